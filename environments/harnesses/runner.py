"""Plays rollouts: each is one harness on one task, in a sandbox of its own, with the policy behind the proxy."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from environments.episodes import Judgement
from environments.harbor.trial import task_sandbox, verify, with_output
from environments.harnesses.capture import Capture, capture_of
from environments.harnesses.definition import HarnessPlan
from environments.harnesses.engine import Connection, Engine, Policy, RolloutSpec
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

SERVE_SECONDS = 0.1
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutResult:
    judgement: Judgement
    capture: Capture


@dataclass(frozen=True)
class RolloutRunner:
    plan: HarnessPlan
    window: Window
    proxy: Proxy

    def play(self, trials: Sequence[RolloutSpec], policy: Policy) -> list[RolloutResult]:
        """In order. The policy runs on this thread. However this ends, no sandbox is left."""
        engine, stopping = Engine(policy), threading.Event()
        rollouts = [_Rollout(self, engine, Connection(trial, number), stopping) for number, trial in enumerate(trials)]
        with ThreadPoolExecutor(self.plan.concurrency) as pool:
            try:
                futures = [pool.submit(rollout.play) for rollout in rollouts]
                while not all(future.done() for future in futures):
                    engine.serve(SERVE_SECONDS)
            finally:
                stopping.set()
                for rollout in rollouts:
                    rollout.interrupt()
        return [future.result() for future in futures]


@contextmanager
def open_runner(plan: HarnessPlan, window: Window) -> Iterator[RolloutRunner]:
    with private_folder() as folder, open_proxy(Path(folder) / "policy") as proxy:
        yield RolloutRunner(plan, window, proxy)


class _Rollout:
    def __init__(
        self, runner: RolloutRunner, engine: Engine, connection: Connection, stopping: threading.Event
    ) -> None:
        self._runner, self._engine, self._connection, self._stopping = runner, engine, connection, stopping
        self._task, self._program = connection.trial.task, connection.trial.program
        self._limits = runner.plan.limits
        self._sandbox: Sandbox | None = None
        self._capture = Capture()

    def play(self) -> RolloutResult:
        try:
            judgement = self._play()
        except SandboxError as error:
            judgement = _error(str(error))
        except Exception as error:  # One broken rollout is missing data, and does not end the others.
            logger.exception("A rollout of %s failed.", self._task.name)
            judgement = _error(f"The rollout failed: {type(error).__name__}: {error}")
        return RolloutResult(judgement, self._capture)

    def interrupt(self) -> None:
        if self._sandbox:
            self._sandbox.interrupt()

    def _play(self) -> Judgement:
        runner, plan = self._runner, self._runner.plan
        self._stop_if_asked()
        mounts = mounts_for(self._program, runner.proxy.folder)
        spec = SandboxSpec(plan.sandbox, plan.limits, image=plan.image, mounts=mounts)
        with task_sandbox(self._task, spec) as self._sandbox:
            self._stop_if_asked()
            with runner.proxy.recording(self._engine, self._connection, self._limits.turns) as recording:
                finished = self._run(self._sandbox, recording)
                self._capture = capture_of(recording.export())
            if problem := self._problem(recording, finished):
                return _error(problem)
            judgement = verify(self._task, self._sandbox)
        ending = f"The harness was ended at {finished.limit}. " if finished.limit else ""
        return replace(judgement, reason=ending + judgement.reason)

    def _stop_if_asked(self) -> None:
        if self._stopping.is_set():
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

        self._engine.connect(connection)
        try:
            finished = run_harness(
                self._program, sandbox, self._task.instruction, self._task.env, recording.key, window, watch
            )
        finally:
            self._engine.disconnect(connection)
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
