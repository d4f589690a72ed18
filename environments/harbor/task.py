"""A Harbor task, a stored set of them, and the settings and report of the check that makes such a set."""

import zipfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, StrictInt, TypeAdapter, model_validator

from environments.episodes import Split, Task
from environments.harnesses.definition import Frozen, SandboxKind, SandboxLimits, Secrets, check_sandbox
from environments.splits import HELD_OUT_PERCENT
from runs.protocol.fields import inner_path
from runs.protocol.text import digest_of

TEST_SCRIPT = "test.sh"
SOLUTION_SCRIPT = "solve.sh"
WORKDIR = "/app"

TASKS_PATH = "tasks.zip"
_INDEX = "index.json"

REPORT_PATH = "report.json"
MAX_TASKS = 20_000


class Unsupported(Exception):
    """The folder cannot be used as a task. The message says why."""


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class File(_Part):
    content: bytes
    executable: bool = False


Files = dict[str, File]


class Script(_Part):
    """The tests or the solution: a folder that enters the sandbox only when it is run."""

    # By their path within the folder.
    files: Files
    env: dict[str, str] = {}
    seconds: float = 600
    # The network that it declares: names, *.domains and address ranges, or * for any public host.
    hosts: list[str] = []

    @property
    def command(self) -> str | None:
        """A solution as one shell command, for a warm start. None if it needs files of its own."""
        if self.files.keys() != {SOLUTION_SCRIPT}:
            return None
        script = self.files[SOLUTION_SCRIPT].content.decode(errors="replace")
        return (script.partition("\n")[2] if script.startswith("#!") else script).strip()


class Step(_Part):
    """One instruction and its tests. The steps of a task share a sandbox, and each has a new conversation."""

    instruction: str
    tests: Script
    # Its hosts are the agent's too.
    solution: Script
    # These go into the working directory first, and a setup.sh among them is run.
    files: Files = {}
    healthcheck: str | None = None
    # With less, the later steps are not played.
    min_rewards: dict[str, float] = {}


class HarborTask(_Part):
    """What a rollout needs of a task, whether it was read from a folder or generated."""

    name: str
    instruction: str
    workdir: str = WORKDIR
    # What the agent finds, by absolute path.
    files: Files = {}
    env: dict[str, str] = {}
    # For Docker: the image that needs no building, if the task names one.
    image: str | None = None
    # The environment folder, kept only if its Dockerfile does more than place files and so has to be built.
    build: Files = {}
    tests: Script
    solution: Script
    # If it has any, they take the place of its own tests and solution, and the instruction is all of theirs.
    steps: list[Step] = []
    last_step_counts: bool = False
    mcp_servers: list[dict[str, Any]] = []
    skills_dir: str | None = None
    # What it needs that bubblewrap lacks.
    needs: list[str] = []
    # As it was published, for Harbor's library. Without it, Harbor is given a folder made from the fields above.
    folder: Files = {}
    # A build and a Compose file act outside any sandbox, so the check allows them only to the operator.
    may_build: bool = True
    # It declares a network, and was checked with it. Every rollout then has the same.
    networked: bool = False
    # Its solution leaves a process running, such as a server for the tests. So the agent's are not ended either.
    keeps_processes: bool = False

    @cached_property
    def content_digest(self) -> str:
        """Covers only what the agent sees, so that a renamed or regraded copy of a task stays in the same split."""
        met = {"instruction", "workdir", "files", "build", "env"}
        # An image under a task's own files is only its base. With no files, the image is what holds the task.
        seen = self.model_dump(mode="json", include=met if self.files else {*met, "image"})
        if self.steps:
            seen["steps"] = [step.model_dump(mode="json", include={"files"}) for step in self.steps]
        return digest_of(seen)

    @property
    def all_steps(self) -> list[Step]:
        return self.steps or [Step(instruction=self.instruction, tests=self.tests, solution=self.solution)]

    @property
    def command(self) -> str | None:
        """The solution of its first step, if each step's is one shell command."""
        commands = [step.solution.command for step in self.all_steps]
        return commands[0] if all(commands) else None


class Entry(BaseModel):
    digest: str
    instruction: str
    split: Split | None = None

    @property
    def task(self) -> Task:
        state = f"files {self.digest[:16]}"
        return Task(self.instruction, "", data={"digest": self.digest}, state=state, split=self.split)


_ENTRIES = TypeAdapter(list[Entry])


def write_set(path: Path, entries: list[Entry], tasks: Iterable[HarborTask], sandbox: str) -> None:
    """Writes a zip with an index and a file for each task. The same tasks give the same bytes.

    `sandbox` describes where they were checked, so that a check in another gives another set.
    """
    with zipfile.ZipFile(path, "w") as zipped:
        zipped.comment = sandbox.encode()
        zipped.writestr(zipfile.ZipInfo(_INDEX), _ENTRIES.dump_json(entries), zipfile.ZIP_DEFLATED)
        for task in tasks:
            zipped.writestr(zipfile.ZipInfo(task.content_digest), task.model_dump_json(), zipfile.ZIP_DEFLATED)


def read_entries(path: Path) -> list[Entry]:
    with zipfile.ZipFile(path) as zipped:
        return _ENTRIES.validate_json(zipped.read(_INDEX))


def read_stored_task(path: Path, digest: str) -> HarborTask:
    with zipfile.ZipFile(path) as zipped:
        return HarborTask.model_validate_json(zipped.read(digest))


class CheckSettings(Frozen):
    path: Annotated[
        Annotated[str, AfterValidator(inner_path)] | None, Field(description="The folder to look in. By default, all.")
    ] = None
    sandbox: SandboxKind = "bubblewrap"
    image: Annotated[str | None, Field(max_length=256, description="For tasks that name none.")] = None
    secrets: Secrets = []
    limits: SandboxLimits = SandboxLimits()
    held_out_percent: Annotated[StrictInt, Field(ge=1, le=90)] = HELD_OUT_PERCENT
    evaluation_only: Annotated[StrictBool, Field(description="Hold out every task, and never train on one.")] = False

    @model_validator(mode="after")
    def _fits_its_sandbox(self) -> Self:
        check_sandbox(self.sandbox, self.image, self.secrets)
        return self


class CheckJob(CheckSettings):
    # The engine builds an image with no limits, and fetches a Dockerfile's URLs from the host's own network.
    may_build: bool = False


class Checked(BaseModel):
    # The folder's path.
    name: str
    # These two are None for a task that is left out, and the reason is None for one that is used.
    task_id: str | None = None
    split: Split | None = None
    reason: str | None = None

    @property
    def summary(self) -> str:
        return (self.reason or "").partition("\n")[0]

    @property
    def detail(self) -> str:
        """What the scripts printed."""
        return (self.reason or "").partition("\n")[2]


class Report(BaseModel):
    tasks: list[Checked]

    @property
    def used(self) -> list[Checked]:
        return [task for task in self.tasks if task.reason is None]

    @property
    def left_out(self) -> list[Checked]:
        return [task for task in self.tasks if task.reason is not None]
