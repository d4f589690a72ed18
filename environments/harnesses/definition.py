"""A harness is a pinned package and how to point it at the policy. The shipped ones are in data/."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from runs.protocol.text import digest_of

SandboxKind = Literal["bubblewrap", "docker", "e2b", "daytona", "modal"]
CLOUD_TITLES = {"e2b": "E2B", "daytona": "Daytona", "modal": "Modal"}
HarnessName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{0,63}$")]
MAX_HARNESSES = 16

DATA = Path(__file__).parent / "data"
MAX_DEFINITION_BYTES = 1024 * 1024
Api = Literal["chat", "responses", "messages", "gemini"]
API_TITLES: dict[str, str] = {
    "chat": "OpenAI Chat",
    "responses": "OpenAI Responses",
    "messages": "Anthropic Messages",
    "gemini": "Gemini",
}


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("names a harness twice")
    return names


Harnesses = Annotated[list[HarnessName], Field(max_length=MAX_HARNESSES), AfterValidator(_distinct)]

# They become variables of a process on the worker, where a name such as LD_PRELOAD would run a team's code.
Secrets = Annotated[
    list[Annotated[str, Field(pattern=r"^[A-Z][A-Z0-9_]{0,100}_(KEY|TOKEN|SECRET|PASSWORD)$")]],
    Field(max_length=20, description="The team's secrets that tasks may read as ${NAME}."),
]


def check_sandbox(sandbox: SandboxKind, image: str | None, secrets: list[str]) -> None:
    if sandbox == "bubblewrap" and (image or secrets):
        raise ValueError(f"takes no {'image' if image else 'secrets'} if its sandbox is bubblewrap")
    if taken := [name for name in secrets if name.startswith(("HELDOUT_", f"{sandbox.upper()}_"))]:
        raise ValueError(f"cannot give tasks {taken[0]}, which is a setting of the worker's")


class Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class SandboxLimits(Frozen):
    """The limits of one rollout. There is one set, so that training and evaluation cannot differ."""

    turns: Annotated[int, Field(ge=1, le=1000, title="Calls to the model", description="Side calls included.")] = 20
    seconds: int = Field(default=600, ge=1, le=86_400, title="Seconds", description="Without waits for the model.")
    cpus: Annotated[int, Field(ge=1, le=256, title="Processor cores")] = 2
    memory_mb: Annotated[int, Field(ge=16, le=2**20, title="Memory, in MiB")] = 2048
    disk_mb: Annotated[int, Field(ge=1, le=2**20, title="Files written, in MiB")] = 1024
    processes: Annotated[int, Field(ge=16, le=16_384, title="Processes and threads")] = 512


class HarnessPlan(Frozen):
    """The part of a recipe that names its harnesses, their sandbox and their limits."""

    # Empty only in a recipe that is never trained.
    training: Harnesses = []
    evaluation: Annotated[Harnesses, Field(min_length=1)]
    sandbox: SandboxKind = "bubblewrap"
    image: Annotated[str | None, Field(max_length=256, description="For tasks that name none.")] = None
    secrets: Secrets = Field(default=[], exclude_if=lambda names: not names)
    limits: SandboxLimits = SandboxLimits()
    concurrency: Annotated[int, Field(ge=1, le=256, title="Sandboxes at a time")] = 8

    @model_validator(mode="after")
    def _fits_its_sandbox(self) -> Self:
        check_sandbox(self.sandbox, self.image, self.secrets)
        return self

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.training, *self.evaluation]))


class HarnessError(Exception):
    """Its message is for the operator."""


class Package(Frozen):
    manager: Literal["npm", "pip"]
    name: Annotated[str, Field(pattern=r"^(@\w[\w.-]*/)?\w[\w.-]*$", max_length=200)]
    # One version, and no range or tag.
    version: Annotated[str, Field(pattern=r"^\d+(\.\d+)+[\w.+-]*$", max_length=64)]
    # Of Node or Python.
    runtime: Annotated[str, Field(pattern=r"^\d+(\.\d+){0,2}$")]

    @property
    def folder_name(self) -> str:
        return f"{self.name.lstrip('@').replace('/', '-')}-{self.version}-{self.manager}-{self.runtime}"


class Shell(Frozen):
    """How a scripted policy has this harness run a command, for its check and for a warm start."""

    tool: str
    arguments: dict[str, Any] = {"command": "${command}"}
    # For a harness that goes on until it is given a certain command.
    last_command: str | None = None


class Harness(Frozen):
    name: HarnessName
    title: Annotated[str, Field(min_length=1, max_length=100)]
    note: Annotated[str, Field(max_length=500)] = ""
    api: Api
    # Of its first request, with a task of one sentence. Left out, it is estimated by the check.
    prompt_tokens: PositiveInt | None = None
    package: Package
    # The task's instruction goes to the standard input unless a word holds ${instruction}.
    command: Annotated[list[str], Field(min_length=1)]
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str] = {}
    # By their path in the home folder.
    files: dict[Annotated[str, Field(pattern=r"^\.?\w[\w.-]*(/\.?\w[\w.-]*)*$")], str] = {}
    shell: Shell
    # More words for a task that has MCP servers, which ${mcp_config} lists. Without them, the instruction does.
    mcp_arguments: list[str] = []

    @property
    def digest(self) -> str:
        """Covers all that can change the result of its check."""
        return digest_of(self.model_dump(mode="json", exclude={"title", "note", "prompt_tokens", "mcp_arguments"}))


def misfit(title: str, prompt_tokens: int | None, reply_tokens: int, context: int) -> str | None:
    """Why a harness cannot be used in that context."""
    if prompt_tokens is None or prompt_tokens + reply_tokens <= context:
        return None
    return (
        f"{title} does not fit: its prompt has about {prompt_tokens:,} tokens and a reply may have {reply_tokens:,}, "
        f"but the context has room for {context:,}. Choose a harness with a shorter prompt, or a longer context."
    )


def fill(template: Any, values: Mapping[str, str]) -> Any:
    """Replaces each known ${name}, in one pass, so that a value is never read as a template."""
    if isinstance(template, dict):
        return {key: fill(value, values) for key, value in template.items()}
    if isinstance(template, list):
        return [fill(value, values) for value in template]
    if isinstance(template, str):
        return re.sub(r"\$\{(\w+)\}", lambda found: values.get(found[1], found[0]), template)
    return template


def read_definition(path: Path) -> Harness:
    """The file's name is the harness's. With `extends`, it starts from a shipped one, and tables are merged."""
    try:
        return Harness.model_validate(_fields(path) | {"name": path.stem})
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise HarnessError(f"{path} does not define a harness. {problems}.") from None


def _fields(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_DEFINITION_BYTES:
            raise HarnessError(f"{path} is larger than 1 MiB.")
        fields = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise HarnessError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise HarnessError(f"{path} is not TOML in UTF-8: {error}.") from None
    if (parent := fields.pop("extends", None)) is None:
        return fields
    if parent not in [each.stem for each in DATA.glob("*.toml")]:
        raise HarnessError(f"{path} extends {parent!r}, which is not a shipped harness.")
    base = _fields(DATA / f"{parent}.toml")
    del base["prompt_tokens"]
    tables = {key: base[key] | value for key, value in fields.items() if type(base.get(key)) is type(value) is dict}
    return base | fields | tables


@cache
def shipped_harnesses() -> dict[str, Harness]:
    return {path.stem: read_definition(path) for path in sorted(DATA.glob("*.toml"), key=lambda path: path.stem)}
