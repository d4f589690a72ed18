"""One Harbor task, reduced to what a rollout needs. It is the same whether read from a folder or generated."""

from functools import cached_property

from pydantic import BaseModel, ConfigDict

from runs.protocol.digests import digest_of

TEST_SCRIPT = "test.sh"
SOLUTION_SCRIPT = "solve.sh"
WORKDIR = "/app"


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


class HarborTask(_Part):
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

    @cached_property
    def content_digest(self) -> str:
        """Of what the agent meets, so that a renamed or regraded copy of a task stays in the same split."""
        met = {"instruction", "workdir", "files", "build", "env"}
        # An image under a task's own files is only its base. With no files, the image is what holds the task.
        return digest_of(self.model_dump(mode="json", include=met if self.files else {*met, "image"}))

    @property
    def command(self) -> str | None:
        """The solution as one shell command, for a warm start. None if it needs files of its own."""
        if self.solution.files.keys() != {SOLUTION_SCRIPT}:
            return None
        script = self.solution.files[SOLUTION_SCRIPT].content.decode(errors="replace")
        return (script.partition("\n")[2] if script.startswith("#!") else script).strip()
