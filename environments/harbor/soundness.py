"""A task is used only if its solution scores 1 and doing nothing scores 0."""

import re

from environments.episodes import Judgement
from environments.harbor.task import HarborTask
from environments.harbor.trial import solve, task_sandbox, verify, with_output
from environments.harnesses.sandbox import SandboxError, SandboxSpec

_DOWNLOADS = re.compile(rb"^[^#\n]*\b(apt(-get)? (update|install)|pip3? install|uvx|npm install|curl|wget)\b", re.M)
NO_NETWORK = "Its scripts download tools, and a sandbox has no network. Install them in the task's image. "


def flaw_of(task: HarborTask, spec: SandboxSpec) -> str | None:
    """Why the task cannot be used in such a sandbox, or None. Each of the two trials has a fresh one."""
    try:
        with task_sandbox(task, spec) as sandbox:
            solution = solve(task, sandbox)
            solved = verify(task, sandbox)
        if solved.reward != 1:
            reason = _hint(task) + _scored("Its solution", solved, 1)
            ending = f"was ended at {solution.limit}" if solution.limit else f"exited with {solution.exit_code}"
            return reason if solution.exit_code == 0 else with_output(f"{reason}\nThe solution {ending}.", solution)
        with task_sandbox(task, spec) as sandbox:
            idle = verify(task, sandbox)
    except SandboxError as error:
        return _hint(task) + str(error)
    return None if idle.reward == 0 else _scored("Doing nothing", idle, 0)


def _scored(who: str, judgement: Judgement, wanted: int) -> str:
    score = "gets no reward" if judgement.reward is None else f"scores {judgement.reward:g}"
    return f"{who} {score}, and must score {wanted}.\n{judgement.reason}"


def _hint(task: HarborTask) -> str:
    """Offline, such a script writes a reward of 0, which looks like a wrong answer."""
    scripts = [file for path, file in (task.tests.files | task.solution.files).items() if path.endswith(".sh")]
    return NO_NETWORK if any(_DOWNLOADS.search(file.content) for file in scripts) else ""
