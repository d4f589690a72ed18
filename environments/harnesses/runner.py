"""Plays rollouts: each is one harness on one task, in a sandbox of its own, with the policy behind the proxy."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from environments.episodes import Judgement
from environments.harbor.trials import Trials, open_trials
from environments.harbor.verdicts import with_output
from environments.harnesses.capture import Capture, capture_of
from environments.harnesses.definition import HarnessPlan
from environments.harnesses.engine import Connection, Policy, RolloutSpec
from environments.harnesses.launch import Window, mounts_for, run_harness
from environments.harnesses.proxy import Proxy, Recording, open_proxy
from environments.harnesses.sandbox import (
    INTERRUPTED,
    Finished,
    Sandbox,
    SandboxError,
    SandboxSpec,
    Turn,
    over_time,
    private_folder,
)
from runs.protocol.vocabulary import Outcome

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutResult:
    judgement: Judgement
    capture: Capture
    seconds: float


class RolloutRunner:
    """Up to `plan.concurrency` rollouts run at once, and none waits for another."""

    def __init__(self, plan: HarnessPlan, window: Window, proxy: Proxy, trials: Trials) -> None:
        self.plan, self.window, self.proxy, self.trials = plan, window, proxy, trials
        self._pool = ThreadPoolExecutor(plan.concurrency)
        self._unfinished: dict[Future[RolloutResult], _Rollout] = {}

    def submit(self, trial: RolloutSpec, policy: Policy) -> Future[RolloutResult]:
        rollout = _Rollout(self, Connection(trial, policy))
        self._unfinished[future := self._pool.submit(rollout.play)] = rollout
        future.add_done_callback(self._unfinished.pop)
        return future

    def play(self, trials: Sequence[RolloutSpec], policy: Policy) -> list[RolloutResult]:
        return [future.result() for future in [self.submit(trial, policy) for trial in trials]]

    def interrupt(self) -> None:
        """Ends every rollout, and returns when no sandbox is left."""
        unfinished = self._unfinished.copy()
        for rollout in unfinished.values():
            rollout.interrupt()
        wait([future for future in unfinished if not future.cancel()])

    def close(self) -> None:
        self.interrupt()
        self._pool.shutdown()


@contextmanager
def open_runner(plan: HarnessPlan, window: Window) -> Iterator[RolloutRunner]:
    with (
        private_folder() as folder,
        open_proxy(Path(folder) / "policy") as proxy,
        open_trials(plan.sandbox, plan.secrets) as trials,
        closing(RolloutRunner(plan, window, proxy, trials)) as runner,
    ):
        yield runner


class _Rollout:
    def __init__(self, runner: RolloutRunner, connection: Connection) -> None:
        self._runner, self._connection, self._interrupted = runner, connection, threading.Event()
        self._task, self._program = connection.trial.task, connection.trial.program
        self._limits = runner.plan.limits
        self._finished: Finished | None = None
        self._seconds_left = float(self._limits.seconds)
        self._capture = Capture()

    def play(self) -> RolloutResult:
        began = time.monotonic()
        try:
            judgement = self._play()
        except SandboxError as error:
            judgement = _error(str(error))
        except Exception as error:  # One broken rollout is missing data, and does not end the others.
            logger.exception("A rollout of %s failed.", self._task.name)
            judgement = _error(f"The rollout failed: {type(error).__name__}: {error}")
        return RolloutResult(judgement, self._capture, time.monotonic() - began)

    def interrupt(self) -> None:
        self._interrupted.set()

    def _play(self) -> Judgement:
        runner, plan = self._runner, self._runner.plan
        if self._interrupted.is_set():
            raise SandboxError(INTERRUPTED)
        mounts = mounts_for(self._program, runner.proxy.folder)
        spec = SandboxSpec(plan.sandbox, plan.limits, image=plan.image, mounts=mounts, interrupted=self._interrupted)
        with runner.proxy.recording(self._connection, self._limits.turns) as recording:
            judgement = runner.trials.play(self._task, spec, partial(self._take_turn, recording)).judgement
        limit = self._finished and self._finished.limit
        return replace(judgement, reason=(f"The harness was ended at {limit}. " if limit else "") + judgement.reason)

    def _take_turn(self, recording: Recording, sandbox: Sandbox, turn: Turn) -> None:
        """The limits are for all of a task's steps together."""
        self._connection.step = turn.step
        self._finished = finished = self._run(sandbox, turn, recording)
        self._capture = capture_of(recording.export())
        if problem := self._problem(recording, finished):
            raise SandboxError(problem)

    def _run(self, sandbox: Sandbox, turn: Turn, recording: Recording) -> Finished:
        connection, limits, window = self._connection, self._limits, self._runner.window
        # Each step has a conversation, and so a context, of its own.
        connection.too_long = None
        deadline = connection.clock() + self._seconds_left

        def watch() -> str | None:
            if connection.outage:
                # Left alone, a harness would try again for minutes.
                return "an outage of the policy"
            if connection.too_long:
                return f"its context of {window.context:,} tokens"
            if recording.is_out_of_budget:
                return f"its limit of {limits.turns} turns"
            return over_time(limits.seconds) if connection.clock() > deadline else None

        try:
            finished = run_harness(self._program, sandbox, turn, recording.key, window, watch)
        finally:
            connection.close()
        self._seconds_left = deadline - connection.clock()
        return replace(finished, limit=finished.limit or watch())

    def _problem(self, recording: Recording, finished: Finished) -> str | None:
        """Why the rollout says nothing about the model. Exit codes cannot tell: most harnesses exit 0 in an outage."""
        if self._connection.outage or recording.upstream_errors:
            return f"The policy could not answer. {self._connection.outage or ''}".strip()
        if not self._capture.sequences:
            if self._connection.too_long:
                return f"The harness's first prompt does not fit. {self._connection.too_long}"
            ending = f"was ended at {finished.limit}" if finished.limit else f"exited with code {finished.exit_code}"
            return with_output(f"The harness {ending} before it had called the model.", finished.output)
        if self._capture.faults:
            return f"The proxy's record is unsound: {self._capture.faults[0]}"
        return None


def _error(reason: str) -> Judgement:
    return Judgement(Outcome.ERROR, None, None, reason)
