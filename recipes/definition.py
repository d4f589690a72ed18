"""A recipe fixes everything about a managed run but its size and seed. The files in data/ hold the shipped ones."""

import tomllib
from functools import cache
from math import ceil
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from environments.graders.spec import GraderSpec
from environments.harnesses.plan import HarnessPlan
from recipes.warm_start import WarmStart
from runs.protocol.digests import digest_of

DATA = Path(__file__).parent / "data"
QUICKSTART = "arithmetic-135m"
MAX_GPUS = 16

Openable = Literal[
    "learning_rate",
    "lora_rank",
    "lora_alpha",
    "prompts_per_step",
    "samples_per_prompt",
    "temperature",
    "kl_coefficient",
]


def optional(default: Any = None) -> Any:
    """A field that is left out of a dump while it has its default, so that older recipes keep their digests."""
    return Field(default=default, exclude_if=lambda value: value == default)


def round_limit(tokens: float) -> int:
    """The next power of two."""
    return 1 << (ceil(tokens) - 1).bit_length()


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class StartingAdapter(Part):
    """An earlier run's adapter. The baseline is scored with it, and training continues it."""

    run: str
    # Of its weights file.
    sha256: str


class Model(Part):
    # On the hub, or the name of the folder.
    id: str
    # A commit, because a branch can move under a qualified recipe. A folder has none.
    revision: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None = optional()
    # One of the operator's input folders. It appears at `$HELDOUT_INPUTS/model`, and so do stored files.
    folder: str | None = optional()
    # The SHA-256 of each stored file, by name.
    files: dict[str, str] = optional({})
    # Its download needs the team's HF_TOKEN secret.
    gated: bool = optional(False)
    adapter: StartingAdapter | None = optional()

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.revision, self.folder, self.files))) != 1:
            raise ValueError("needs one of revision, folder and files")
        return self


class TaskSource(Part):
    adapter: str
    name: str
    label: str
    settings: dict[str, Any] = {}
    # None when there are too many to count.
    distinct_tasks: PositiveInt | None = None
    # How many of the distinct tasks fall in each split.
    held_out_tasks: PositiveInt | None = None
    validation_tasks: int | None = optional()
    qualification_tasks: int | None = optional()
    evaluation_only: bool = optional(False)


class Prompt(Part):
    system: str
    # For one reply.
    max_new_tokens: PositiveInt
    # Passed to the model's chat template.
    template_options: dict[str, Any] = {}
    # An episode that reaches either has failed. The tokens are those of the whole conversation.
    max_turns: PositiveInt | None = optional()
    max_episode_tokens: PositiveInt | None = optional()
    # Whether ending within the limit is part of the task. If not, a recipe whose replies are mostly cut off does not
    # qualify. The builder always sets it, to false by default. A recipe that lacks it keeps qualifying as it did.
    brevity: bool = optional(True)

    def with_limit(self, max_new_tokens: int | None) -> "Prompt":
        """A launch's own limit. What the recipe says about brevity was said of another."""
        if max_new_tokens in (None, self.max_new_tokens):
            return self
        return self.model_copy(update={"max_new_tokens": max_new_tokens, "brevity": False})


class Trainer(Part):
    algorithm: Literal["GRPO"] = "GRPO"
    learning_rate: PositiveFloat
    lora_rank: PositiveInt
    lora_alpha: PositiveInt
    prompts_per_step: PositiveInt
    samples_per_prompt: Annotated[int, Field(ge=2)]
    temperature: PositiveFloat = 1.0
    kl_coefficient: NonNegativeFloat = 0.0
    checkpoint_steps: PositiveInt = 10
    # What a launch may override. It changes nothing that a job does, so no dump or digest has it.
    open: list[Openable] = Field(default=[], exclude=True)

    @property
    def attempts_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt


class RecipeRuntime(Part):
    # "any" takes CUDA where there is one, else the CPU.
    device: Literal["any", "cuda"]
    description: str
    grace_seconds: PositiveInt = 30
    # Of one worker, with a process for each. On a CPU, as many processes share its cores.
    gpus: Annotated[int, Field(ge=1, le=MAX_GPUS)] = optional(1)


class Size(Part):
    tasks: PositiveInt
    steps: PositiveInt


class Recipe(Part):
    # A team's recipe ends in its version, as in "invoices@2".
    id: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*(@[1-9][0-9]*)?$")]
    title: str
    summary: str
    outputs: list[str]
    model: Model
    environment: TaskSource
    grader: GraderSpec
    prompt: Prompt
    trainer: Trainer
    runtime: RecipeRuntime
    defaults: Size
    qualification: Size
    warm_start: WarmStart | None = optional()
    harnesses: HarnessPlan | None = optional()
    # The id of the team that built it. Being in the digest, it keeps one team's qualification from serving another.
    team: str | None = optional()
    # For each of the job's stored inputs, by its name: a digest of its files' paths and hashes.
    inputs: dict[str, str] = optional({})

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump(mode="json"))

    def in_full(self) -> dict[str, Any]:
        """With the open settings, which a dump leaves out."""
        fields = self.model_dump(mode="json")
        return fields | {"trainer": fields["trainer"] | {"open": self.trainer.open}}

    @property
    def trainable(self) -> bool:
        return not (self.environment.evaluation_only or (self.harnesses and not self.harnesses.training))


@cache
def all_recipes() -> tuple[Recipe, ...]:
    """The shipped ones. Those that run anywhere come first."""
    recipes = (Recipe.model_validate(tomllib.loads(path.read_text("utf-8"))) for path in DATA.glob("*.toml"))
    return tuple(sorted(recipes, key=lambda recipe: (recipe.runtime.device != "any", recipe.id)))


def find_recipe(recipe_id: str) -> Recipe | None:
    return next((recipe for recipe in all_recipes() if recipe.id == recipe_id), None)
