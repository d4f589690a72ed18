"""What a check of task folders is asked to do, and what it found."""

from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, StrictBool, StrictInt, model_validator

from environments.episodes import Split
from environments.harnesses.plan import Frozen, Limits, SandboxKind
from environments.splits import HELD_OUT_PERCENT
from runs.protocol.paths import inner_path

REPORT_PATH = "report.json"
MAX_TASKS = 20_000


class CheckSettings(Frozen):
    path: Annotated[
        Annotated[str, AfterValidator(inner_path)] | None, Field(description="The folder to look in. By default, all.")
    ] = None
    sandbox: SandboxKind = "bubblewrap"
    image: Annotated[str | None, Field(max_length=256, description="With Docker: for tasks that name none.")] = None
    limits: Limits = Limits()
    held_out_percent: Annotated[StrictInt, Field(ge=1, le=90)] = HELD_OUT_PERCENT
    evaluation_only: Annotated[StrictBool, Field(description="Hold out every task, and never train on one.")] = False

    @model_validator(mode="after")
    def _image_is_for_docker(self) -> Self:
        if self.image and self.sandbox != "docker":
            raise ValueError("takes an image only if its sandbox is docker")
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
