"""A trial in bubblewrap, by Harbor's rules, with the worker's own programs in place of the task's image."""

import json
import math
import posixpath
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from environments.harbor.dockerfile import Image, Layer, read_dockerfile
from environments.harbor.network import ANY_HOST
from environments.harbor.task import SOLUTION_SCRIPT, TEST_SCRIPT, File, HarborTask, Script, Step
from environments.harbor.verdicts import Agent, NoReward, Played, judged, reward_of, unjudged, with_output
from environments.harnesses.backends import PATH, BubblewrapSandbox, open_sandbox
from environments.harnesses.sandbox import Finished, SandboxError, SandboxSpec, Turn

VERIFIER_LOGS = "/logs/verifier"
REWARD_FILES = ("reward.json", "reward.txt")
CLEARING_SECONDS = 120
SETUP_SECONDS = 600
# The agent may have written a reward for itself, or a conftest.py beside the tests to come.
_CLEAR = f"""
chmod -R u+rwx /tests /logs 2>/dev/null
rm -rf {VERIFIER_LOGS} /tests && mkdir -p {VERIFIER_LOGS} /tests
"""
# A script with no #! line is run by the calling shell, and Harbor's is bash.
_RUN = 'if command -v bash >/dev/null; then exec bash -c "$1"; else exec sh -c "$1"; fi'

# The worker's programs cannot be written. So pip installs into a Python of the sandbox's own, and apt-get only says
# whether the worker has the packages.
_VENV = "/opt/heldout-python"
_INSTALLED = Path("/var/lib/dpkg/status")
_PIP = f'#!/bin/sh\nPIP_DISABLE_PIP_VERSION_CHECK=1 exec "{sys.executable}" -m pip --python {_VENV}/bin/python "$@"\n'
_APT = r"""#!/bin/sh
for word; do
  case $word in install) asks=1; continue;; -*) continue;; esac
  [ -z "$asks" ] || command -v "$word" >/dev/null || grep -qsx "Package: ${word%%=*}" /heldout/packages ||
    { echo "Bubblewrap has the worker's programs, which lack $word. Install that, or use Docker." >&2; exit 100; }
done
"""
_INSTALLERS = {"pip": _PIP, "pip3": _PIP, "apt": _APT, "apt-get": _APT}


def play(task: HarborTask, spec: SandboxSpec, agent: Agent) -> Played:
    if task.needs:
        raise SandboxError(f"It needs what bubblewrap lacks: {', '.join(task.needs)}. Use the Docker sandbox.")
    scores: list[dict[str, float]] = []
    solution, output = None, ""
    with _built(task, spec) as trial:
        for number, step in enumerate(task.all_steps):
            trial.prepare(step, is_first=number == 0)
            if agent == "oracle":
                solution = trial.run_script(step.solution, "/solution", SOLUTION_SCRIPT)
            elif agent != "nop":
                with trial.reaching(step.solution.hosts):
                    agent(trial.sandbox, Turn(number, step.instruction, trial.env, task.mcp_servers, task.skills_dir))
            try:
                trial.clear()
                output = (tests := trial.run_script(step.tests, "/tests", TEST_SCRIPT)).output
                scores.append(rewards := trial.rewards(tests))
            except NoReward as error:
                return Played(unjudged(str(error), output), solution)
            if any(rewards.get(name, -math.inf) < least for name, least in step.min_rewards.items()):
                break
    counted = scores[-1:] if task.last_step_counts else scores
    means = {name: sum(each.get(name, 0) for each in counted) / len(counted) for some in counted for name in some}
    return Played(judged(means, output), solution)


@dataclass
class _Trial:
    task: HarborTask
    sandbox: BubblewrapSandbox
    env: dict[str, str]

    @contextmanager
    def reaching(self, hosts: Sequence[str]) -> Iterator[None]:
        self.sandbox.hosts = hosts if self.task.networked else ()
        yield
        self.sandbox.hosts = ()

    def place(self, files: Mapping[str, File], folder: str = "/") -> None:
        for executable in (False, True):
            chosen = {path: file.content for path, file in files.items() if file.executable == executable}
            self.sandbox.write({posixpath.join(folder, path): content for path, content in chosen.items()}, executable)

    def require(self, what: str, command: str, env: Mapping[str, str], hosts: Sequence[str] = ()) -> None:
        with self.reaching(hosts):
            done = self.sandbox.run(["sh", "-c", _RUN, "sh", command], SETUP_SECONDS, env)
        if done.exit_code != 0:
            raise SandboxError(with_output(f"{what} failed in bubblewrap.", done.limit or done.output))

    def apply(self, layer: Layer) -> None:
        self.place(layer.files)
        if layer.command:
            command = f'mkdir -p "$HELDOUT_WORKDIR" && cd "$HELDOUT_WORKDIR" || exit\n{layer.command}'
            env = {"HOME": self.sandbox.home, **layer.env, "HELDOUT_WORKDIR": layer.workdir}
            # As in Harbor, a build is not held to the hosts that the task declares.
            self.require(f"Its Dockerfile's RUN {layer.command[:60]}", command, env, [ANY_HOST])

    def prepare(self, step: Step, is_first: bool) -> None:
        if not is_first:
            self.clear()
        self.place(step.files, self.task.workdir)
        if "setup.sh" in step.files:
            self.require("A step's setup.sh", "bash setup.sh", self.env, step.solution.hosts)
        if step.healthcheck:
            self.require("A step's healthcheck", step.healthcheck, self.env)

    def clear(self) -> None:
        if (cleared := self.sandbox.run(_CLEAR, CLEARING_SECONDS)).exit_code != 0:
            raise SandboxError(f"The sandbox could not be prepared for the tests: {cleared.limit or cleared.output}")

    def run_script(self, script: Script, folder: str, name: str) -> Finished:
        self.place(script.files | {name: File(content=script.files[name].content, executable=True)}, folder)
        with self.reaching(script.hosts):
            return self.sandbox.run(["sh", "-c", _RUN, "sh", f"{folder}/{name}"], script.seconds, self.env | script.env)

    def rewards(self, tests: Finished) -> dict[str, float]:
        """The script's exit code is ignored, as in Harbor."""
        if tests.limit:
            raise NoReward(f"The test script was ended at {tests.limit}.")
        for name in REWARD_FILES:
            if (content := self.sandbox.read(f"{VERIFIER_LOGS}/{name}")) is not None:
                return _read_rewards(name, content.decode(errors="replace"))
        raise NoReward(f"The tests wrote neither reward.json nor reward.txt in {VERIFIER_LOGS}.")


def _read_rewards(name: str, text: str) -> dict[str, float]:
    try:
        found = json.loads(text) if name.endswith(".json") else float(text)
        reward_of(found)
    except (ValueError, RecursionError):
        raise NoReward(f"The tests wrote {text.strip()[:80]!r} to {name}, which is not a reward.") from None
    named = found if isinstance(found, dict) else {"reward": found}
    return {key: value for key, value in named.items() if isinstance(value, int | float)}


@contextmanager
def _built(task: HarborTask, spec: SandboxSpec) -> Iterator[_Trial]:
    """A sandbox with the task's files, and neither its tests nor its solution."""
    installs = bool(task.build) or task.networked
    path = f"{_VENV}/bin:{PATH}" if installs else PATH
    image = Image(layers=[Layer(task.files)], files=task.files)
    if task.build:
        image = read_dockerfile(task.build["Dockerfile"].content.decode(errors="replace"), task.build, path)
    folders = [*spec.folders, *sorted({posixpath.dirname(each) for each in task.files})]
    mounts = {**spec.mounts, **({"/heldout/packages": _INSTALLED} if installs and _INSTALLED.exists() else {})}
    with open_sandbox(replace(spec, workdir=task.workdir, folders=folders, mounts=mounts)) as sandbox:
        trial = _Trial(task, sandbox, {"PATH": path} | image.env | task.env)
        if installs:
            # Published tasks are written for root.
            sandbox.home = "/root"
            trial.require("Making its Python", f'"{sys.executable}" -m venv --without-pip {_VENV}', {})
            sandbox.write({f"{_VENV}/bin/{name}": script.encode() for name, script in _INSTALLERS.items()}, True)
        for layer in image.layers:
            trial.apply(layer)
        yield trial
