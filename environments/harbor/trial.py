"""The steps around an agent's work on a Harbor task: a sandbox that holds the task, and then the verifier."""

import io
import json
import re
import tarfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath
from statistics import fmean

from environments.episodes import Judgement
from environments.harbor.task import SOLUTION_SCRIPT, TEST_SCRIPT, File, Files, HarborTask, Script
from environments.harnesses.backends import open_sandbox
from environments.harnesses.sandbox import Finished, Sandbox, SandboxError, SandboxSpec
from runs.protocol.text import MAX_REWARD, digest_of
from runs.protocol.vocabulary import Outcome

REPOSITORY = "heldout-task"
NEEDS_DOCKER = "Its Dockerfile does more than copy files, so it needs the Docker sandbox."
# The rollouts of a group start together, and would all build the same image.
_BUILDING = threading.Lock()

VERIFIER_LOGS = "/logs/verifier"
REWARD_FILES = ("reward.json", "reward.txt")
QUOTED_CHARACTERS = 2000
CLEARING_SECONDS = 120
# The agent may have written a reward for itself, or a conftest.py beside the tests to come.
_CLEAR = f"""
chmod -R u+rwx /tests /logs 2>/dev/null
rm -rf {VERIFIER_LOGS} /tests/* /tests/.[!.]* /tests/..?* && mkdir -p {VERIFIER_LOGS}
"""
# A script with no #! line is run by the calling shell, and Harbor's is bash.
_RUN = 'if command -v bash >/dev/null; then exec bash -c "$1"; else exec sh -c "$1"; fi'

_DOWNLOADS = re.compile(rb"^[^#\n]*\b(apt(-get)? (update|install)|pip3? install|uvx|npm install|curl|wget)\b", re.M)
NO_NETWORK = "Its scripts download tools, and a sandbox has no network. Install them in the task's image. "


def _image_for(task: HarborTask, spec: SandboxSpec) -> str | None:
    if spec.kind == "docker":
        return task.image or (_built(task.build) if task.build else spec.image)
    if task.build:
        raise SandboxError(NEEDS_DOCKER)
    return None


def _built(context: Files) -> str:
    from runs.runtimes.container import build_image

    tag = f"{REPOSITORY}:{digest_of({path: file.model_dump(mode='json') for path, file in context.items()})[:32]}"
    with _BUILDING:
        build_image(tag, _tar(context), SandboxError)
    return tag


def _tar(files: Files) -> io.BytesIO:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for path, file in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(file.content), 0o755 if file.executable else 0o644
            tar.addfile(member, io.BytesIO(file.content))
    buffer.seek(0)
    return buffer


class NoReward(ValueError):
    """The verifier left no usable reward. That is an error, and never a zero."""


def _read_reward(name: str, content: bytes) -> float:
    text = content.decode(errors="replace")
    try:
        return reward_of(json.loads(text) if name.endswith(".json") else float(text))
    except (ValueError, RecursionError):
        raise NoReward(f"The tests wrote {text.strip()[:80]!r} to {name}, which is not a reward.") from None


def reward_of(rewards: object) -> float:
    """Of several named rewards, the one named `reward`, or else their mean."""
    if isinstance(rewards, dict):
        values = [rewards["reward"]] if "reward" in rewards else list(rewards.values())
    else:
        values = [rewards]
    if not values or not all(isinstance(value, int | float) and abs(value) <= MAX_REWARD for value in values):
        raise NoReward("The verifier's reward is not a finite number.")
    return fmean(values)


@contextmanager
def task_sandbox(task: HarborTask, spec: SandboxSpec) -> Iterator[Sandbox]:
    """A sandbox with the task's files, and neither its tests nor its solution. Give the agent `task.env`."""
    folders = sorted({str(PurePosixPath(path).parent) for path in task.files})
    spec = replace(spec, workdir=task.workdir, image=_image_for(task, spec), folders=[*spec.folders, *folders])
    with open_sandbox(spec) as sandbox:
        _place(sandbox, task.files)
        yield sandbox


def verify(task: HarborTask, sandbox: Sandbox) -> Judgement:
    """Call when the agent has ended. The script's exit code is ignored, as in Harbor: only the reward counts."""
    try:
        if (cleared := sandbox.run(_CLEAR, CLEARING_SECONDS)).exit_code != 0:
            raise SandboxError(f"The sandbox could not be prepared for the tests: {cleared.limit or cleared.output}")
        tests = _run(task, task.tests, sandbox, "/tests", TEST_SCRIPT)
    except SandboxError as error:
        return Judgement(Outcome.ERROR, None, None, str(error))
    try:
        reward = _reward(tests, sandbox)
    except (NoReward, SandboxError) as error:
        return Judgement(Outcome.ERROR, None, None, with_output(str(error), tests))
    outcome = Outcome.PASSED if reward >= 1 else Outcome.FAILED
    return Judgement(outcome, reward, None, with_output(f"The tests gave a reward of {reward:g}.", tests))


def solve(task: HarborTask, sandbox: Sandbox) -> Finished:
    """Run the reference solution in the agent's place."""
    return _run(task, task.solution, sandbox, "/solution", SOLUTION_SCRIPT)


def with_output(sentence: str, finished: Finished) -> str:
    return f"{sentence}\n{finished.output.strip()[-QUOTED_CHARACTERS:]}".strip()


def _run(task: HarborTask, script: Script, sandbox: Sandbox, folder: str, name: str) -> Finished:
    files = script.files | {name: File(content=script.files[name].content, executable=True)}
    _place(sandbox, {f"{folder}/{path}": file for path, file in files.items()})
    return sandbox.run(["sh", "-c", _RUN, "sh", f"{folder}/{name}"], script.seconds, task.env | script.env)


def _place(sandbox: Sandbox, files: Mapping[str, File]) -> None:
    for executable in (False, True):
        sandbox.write({path: file.content for path, file in files.items() if file.executable == executable}, executable)


def _reward(tests: Finished, sandbox: Sandbox) -> float:
    if tests.limit:
        raise NoReward(f"The test script was ended at {tests.limit}.")
    for name in REWARD_FILES:
        if (content := sandbox.read(f"{VERIFIER_LOGS}/{name}")) is not None:
            return _read_reward(name, content)
    raise NoReward(f"The tests wrote neither reward.json nor reward.txt in {VERIFIER_LOGS}.")


def flaw_of(task: HarborTask, spec: SandboxSpec) -> str | None:
    """Why the task cannot be used, or None. In fresh sandboxes, its solution must score 1 and doing nothing 0."""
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
