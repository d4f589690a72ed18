"""The sandboxes of AppWorld's episodes. One that plays sees a single task, and never its tests or answers."""

import shutil
import tempfile
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from environments.adapters.sandboxed import STARTING_SECONDS, ProgramEnded, SandboxedProgram
from environments.episodes import EnvironmentFailure
from runs.runtimes.job import Mount

PROGRAM = Path(__file__).with_name("world.py")
ROOT = "/appworld"
OUTPUTS = f"{ROOT}/experiments/outputs"
# The library itself interrupts code after 100 seconds.
SECONDS = STARTING_SECONDS


class Sandbox:
    """Plays one episode at a time, in a fork of `world.py`."""

    def __init__(self, experiment: str, first_task: str, mounts: list[Mount]) -> None:
        self.experiment, self.is_alive, self._has_fork = experiment, True, False
        self._program = SandboxedProgram(PROGRAM, {"root": ROOT, "task": first_task, "experiment": experiment}, mounts)

    def ask(self, **request: Any) -> dict[str, Any]:
        try:
            answer = self._program.ask(request, SECONDS)
        except ProgramEnded:
            self.is_alive = self._has_fork = False
            raise
        self._has_fork = "ended" not in answer
        if "error" in answer:
            raise EnvironmentFailure(f"AppWorld failed: {answer['error']!s:.500}")
        if not self._has_fork:
            raise ProgramEnded("AppWorld's process ended.")
        return answer

    def end_fork(self) -> None:
        if self._has_fork:
            with suppress(EnvironmentFailure):
                self.ask()
        if self._has_fork:
            # The model's code has written to the pipe, so no later answer could be trusted.
            self._program.close()
            self.is_alive = self._has_fork = False


class Sandboxes:
    """They are kept for later episodes, and end with the host."""

    def __init__(self, data: Path) -> None:
        self._data, self._scratch = data, Path(tempfile.mkdtemp(prefix="appworld"))
        self._idle: list[Sandbox] = []
        self._numbers = count()
        self._evaluator: SandboxedProgram | None = None
        self._evaluating = threading.Lock()
        self._outputs = self._scratch / "outputs"

    def take(self, task: str) -> Sandbox:
        try:
            sandbox = self._idle.pop()
        except IndexError:
            return self._new(task)
        self._show(task, sandbox.experiment)
        return sandbox

    def give_back(self, sandbox: Sandbox) -> None:
        sandbox.end_fork()
        for folder in (self._scratch / sandbox.experiment, self._outputs / sandbox.experiment):
            for child in list(folder.iterdir()):
                shutil.rmtree(child, ignore_errors=True)
        if sandbox.is_alive:
            self._idle.append(sandbox)

    def evaluate(self, task: str, played: Sandbox) -> dict[str, Any]:
        """From the databases that it saved, in a sandbox where no model's code has run."""
        with self._evaluating:
            mounts = [Mount(self._data, f"{ROOT}/data"), Mount(self._outputs, OUTPUTS)]
            evaluator, self._evaluator = self._evaluator or SandboxedProgram(PROGRAM, {"root": ROOT}, mounts), None
            tests = evaluator.ask({"task": task, "experiment": played.experiment}, SECONDS)
            if "error" in tests:
                # The library has left its clock frozen.
                evaluator.close()
                raise EnvironmentFailure(f"AppWorld's evaluation failed: {tests['error']:.500}")
            self._evaluator = evaluator
            return tests

    def _new(self, task: str) -> Sandbox:
        name = f"world-{next(self._numbers)}"
        self._show(task, name)
        (self._outputs / name).mkdir(parents=True)
        mounts = [Mount(self._data / shared, f"{ROOT}/data/{shared}") for shared in ("api_docs", "base_dbs")]
        mounts.append(Mount(self._scratch / name, f"{ROOT}/data/tasks"))
        return Sandbox(name, task, [*mounts, Mount(self._outputs / name, f"{OUTPUTS}/{name}", writable=True)])

    def _show(self, task: str, name: str) -> None:
        hidden = shutil.ignore_patterns("ground_truth")
        shutil.copytree(self._data / "tasks" / task, self._scratch / name / task, ignore=hidden)
