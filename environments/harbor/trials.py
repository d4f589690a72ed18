"""A trial is one agent at one task, from the start of its sandbox to its reward. Two of them prove a task sound."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from environments.episodes import Judgement
from environments.harbor import without_docker
from environments.harbor.library import Library, open_library
from environments.harbor.network import NOT_ALLOWED, is_allowed
from environments.harbor.task import HarborTask, Unsupported
from environments.harbor.verdicts import Agent, Played, with_output
from environments.harnesses.definition import SandboxKind
from environments.harnesses.sandbox import SandboxError, SandboxSpec
from runs.runtimes.environment import TASK_NETWORK_VARIABLE

_DOWNLOADS = re.compile(rb"^[^#\n]*\b(apt(-get)? (update|install)|pip3? install|uvx|npm install|curl|wget)\b", re.M)
NO_NETWORK = (
    "Its scripts download tools, and it has no network. A task gets the one that it declares only where the operator "
    f"has set {TASK_NETWORK_VARIABLE}. "
)


@dataclass(frozen=True)
class Trials:
    """Plays any number at once, each on its caller's thread."""

    # None in bubblewrap.
    library: Library | None = None

    def play(self, task: HarborTask, spec: SandboxSpec, agent: Agent) -> Played:
        """Returns, or raises SandboxError, when the sandbox is gone."""
        if task.networked and not is_allowed():
            # Its tests would fail to download their tools, and write a 0 that looks like a wrong answer.
            raise SandboxError(NOT_ALLOWED)
        return (self.library.play if self.library else without_docker.play)(task, spec, agent)


@contextmanager
def open_trials(sandbox: SandboxKind, secrets: Sequence[str] = ()) -> Iterator[Trials]:
    if sandbox == "bubblewrap":
        yield Trials()
    else:
        with open_library(sandbox, secrets) as library:
            yield Trials(library)


def proven(task: HarborTask, spec: SandboxSpec, trials: Trials) -> HarborTask:
    """In fresh sandboxes, its solution must score 1 and doing nothing 0. Raises Unsupported, or returns it to store."""
    try:
        solved = trials.play(task, spec, "oracle")
        if solved.judgement.reward != 1:
            reason = _hint(task) + _scored("Its solution", solved.judgement, 1)
            if (solution := solved.solution) and solution.exit_code != 0:
                ending = f"was ended at {solution.limit}" if solution.limit else f"exited with {solution.exit_code}"
                reason = with_output(f"{reason}\nThe solution {ending}.", solution.output)
            raise Unsupported(reason)
        idle = trials.play(task, spec, "nop").judgement
    except SandboxError as error:
        raise Unsupported(str(error)) from None
    if idle.reward != 0:
        raise Unsupported(_scored("Doing nothing", idle, 0))
    return task.model_copy(update={"keeps_processes": solved.left_processes})


def _scored(who: str, judgement: Judgement, wanted: int) -> str:
    score = "gets no reward" if judgement.reward is None else f"scores {judgement.reward:g}"
    return f"{who} {score}, and must score {wanted}.\n{judgement.reason}"


def _hint(task: HarborTask) -> str:
    """Offline, such a script writes a reward of 0, which looks like a wrong answer."""
    files = [item for step in task.all_steps for script in (step.tests, step.solution) for item in script.files.items()]
    downloads = any(path.endswith(".sh") and _DOWNLOADS.search(file.content) for path, file in files)
    return NO_NETWORK if downloads and not task.networked else ""
