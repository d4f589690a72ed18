"""Plays rollouts: each is one harness on one task, in a sandbox of its own, with the policy behind the proxy."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from environments.episodes import Judgement
from environments.harbor.trial import task_sandbox, verify, with_output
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

    def __init__(self, plan: HarnessPlan, window: Window, proxy: Proxy) -> None:
        self.plan, self.window, self.proxy = plan, window, proxy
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
        closing(RolloutRunner(plan, window, proxy)) as runner,
    ):
        yield runner


class _Rollout:
    def __init__(self, runner: RolloutRunner, connection: Connection) -> None:
        self._runner, self._connection, self._is_interrupted = runner, connection, False
        self._task, self._program = connection.trial.task, connection.trial.program
        self._limits = runner.plan.limits
        self._sandbox: Sandbox | None = None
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
        self._is_interrupted = True
        if self._sandbox:
            self._sandbox.interrupt()

    def _play(self) -> Judgement:
        runner, plan = self._runner, self._runner.plan
        self._stop_if_asked()
        mounts = mounts_for(self._program, runner.proxy.folder)
        spec = SandboxSpec(plan.sandbox, plan.limits, image=plan.image, mounts=mounts)
        with task_sandbox(self._task, spec) as self._sandbox:
            self._stop_if_asked()
            with runner.proxy.recording(self._connection, self._limits.turns) as recording:
                finished = self._run(self._sandbox, recording)
                self._capture = capture_of(recording.export())
            if problem := self._problem(recording, finished):
                return _error(problem)
            judgement = verify(self._task, self._sandbox)
        ending = f"The harness was ended at {finished.limit}. " if finished.limit else ""
        return replace(judgement, reason=ending + judgement.reason)

    def _stop_if_asked(self) -> None:
        if self._is_interrupted:
            raise SandboxError(INTERRUPTED)

    def _run(self, sandbox: Sandbox, recording: Recording) -> Finished:
        connection, limits, window = self._connection, self._limits, self._runner.window
        deadline = connection.clock() + limits.seconds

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
            finished = run_harness(
                self._program, sandbox, self._task.instruction, self._task.env, recording.key, window, watch
            )
        finally:
            connection.close()
        return replace(finished, limit=finished.limit or watch())

    def _problem(self, recording: Recording, finished: Finished) -> str | None:
        """Why the rollout says nothing about the model. Exit codes cannot tell: most harnesses exit 0 in an outage."""
        if self._connection.outage or recording.upstream_errors:
            return f"The policy could not answer. {self._connection.outage or ''}".strip()
        if not self._capture.sequences:
            if self._connection.too_long:
                return f"The harness's first prompt does not fit. {self._connection.too_long}"
            ending = f"was ended at {finished.limit}" if finished.limit else f"exited with code {finished.exit_code}"
            return with_output(f"The harness {ending} before it had called the model.", finished)
        if self._capture.faults:
            return f"The proxy's record is unsound: {self._capture.faults[0]}"
        return None


def _error(reason: str) -> Judgement:
    return Judgement(Outcome.ERROR, None, None, reason)
