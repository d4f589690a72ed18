"""The steps around an agent's work: a sandbox that holds the task, and then the verifier."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePosixPath

from environments.episodes import Judgement
from environments.harbor.images import image_for
from environments.harbor.rewards import NoReward, read_reward
from environments.harbor.task import SOLUTION_SCRIPT, TEST_SCRIPT, File, HarborTask, Script
from environments.harnesses.backends import open_sandbox
from environments.harnesses.sandbox import Finished, Sandbox, SandboxError, SandboxSpec
from runs.protocol.vocabulary import Outcome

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


@contextmanager
def task_sandbox(task: HarborTask, spec: SandboxSpec) -> Iterator[Sandbox]:
    """A sandbox with the task's files, and neither its tests nor its solution. Give the agent `task.env`."""
    folders = sorted({str(PurePosixPath(path).parent) for path in task.files})
    spec = replace(spec, workdir=task.workdir, image=image_for(task, spec), folders=[*spec.folders, *folders])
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
            return read_reward(name, content)
    raise NoReward(f"The tests wrote neither reward.json nor reward.txt in {VERIFIER_LOGS}.")
