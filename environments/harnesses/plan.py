"""The part of a recipe that says in which harnesses a model is trained and scored, and within what limits."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

SandboxKind = Literal["bubblewrap", "docker"]
HarnessName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{0,63}$")]
MAX_HARNESSES = 16


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("names a harness twice")
    return names


Harnesses = Annotated[list[HarnessName], Field(max_length=MAX_HARNESSES), AfterValidator(_distinct)]


class Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Limits(Frozen):
    """For one rollout. There is one set, so that training and evaluation cannot differ."""

    turns: Annotated[int, Field(ge=1, le=1000, title="Calls to the model", description="Side calls included.")] = 20
    seconds: int = Field(default=600, ge=1, le=86_400, title="Seconds", description="Without waits for the model.")
    cpus: Annotated[int, Field(ge=1, le=256, title="Processor cores")] = 2
    memory_mb: Annotated[int, Field(ge=16, le=2**20, title="Memory, in MiB")] = 2048
    disk_mb: Annotated[int, Field(ge=1, le=2**20, title="Files written, in MiB")] = 1024
    processes: Annotated[int, Field(ge=16, le=16_384, title="Processes and threads")] = 512


class HarnessPlan(Frozen):
    # Empty only in a recipe that is never trained.
    training: Harnesses = []
    evaluation: Annotated[Harnesses, Field(min_length=1)]
    sandbox: SandboxKind = "bubblewrap"
    image: Annotated[str | None, Field(max_length=256, description="With Docker: for tasks that name none.")] = None
    limits: Limits = Limits()
    concurrency: Annotated[int, Field(ge=1, le=256, title="Sandboxes at a time")] = 8

    @model_validator(mode="after")
    def _image_is_for_docker(self) -> Self:
        if (self.sandbox == "docker") != bool(self.image):
            raise ValueError("needs an image if its sandbox is docker, and none otherwise")
        return self

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.training, *self.evaluation]))
