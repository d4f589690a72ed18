"""What a team says to build a recipe: the body of the API's request, the builder's form, and a file."""

import re
from typing import Annotated, Any, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, Field, StrictBool, StrictInt, model_validator

from environments.graders.spec import GraderSpec
from environments.harnesses.plan import HarnessPlan
from recipes import trainer_values as ranges
from recipes.compile import MAX_STEPS, MAX_TASKS, Tokens
from recipes.definition import MAX_GPUS, Openable
from recipes.warm_start import WarmStart
from runs.protocol.fields import Label
from teams.validation import Body

Steps = Annotated[StrictInt, Field(ge=1, le=MAX_STEPS)]
Table = Annotated[dict[Label, Any], Field(max_length=200)]


def _recipe_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,63}", name):
        raise ValueError("must be up to 64 small letters, digits, dots and dashes, such as invoice-totals")
    return name


class ModelChoice(Body):
    id: Annotated[Label | None, Field(description="On the Hugging Face Hub.")] = None
    revision: Annotated[Label | None, Field(description="A branch, tag or commit. It is saved as a commit.")] = None
    folder: Annotated[Label | None, Field(description="One of the operator's input folders.")] = None
    run: Annotated[UUID | None, Field(description="A run of a recipe, whose model and adapter are taken.")] = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.id, self.folder, self.run))) != 1 or (self.revision and not self.id):
            raise ValueError("needs one of folder, run, or id with an optional revision")
        return self


class EnvironmentChoice(Body):
    task_set: Annotated[Label | None, Field(description="The id, hash or name of one of the team's.")] = None
    catalog: Annotated[Label | None, Field(description="The id of a catalog entry.")] = None
    adapter: Label | None = None
    name: Annotated[Label | None, Field(description="Which of the adapter's environments.")] = None
    level: Annotated[Label | None, Field(description="A difficulty, whose settings `settings` adds to.")] = None
    settings: Table | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.task_set, self.catalog, self.adapter))) != 1:
            raise ValueError("needs exactly one of a task set, a catalog entry and an adapter")
        if self.task_set and (self.name or self.level or self.settings):
            raise ValueError("takes no name, level or settings with a task set")
        return self


class PromptChoice(Body):
    system: Annotated[str, Field(max_length=100_000)] | None = None
    max_new_tokens: Tokens | None = None
    max_turns: Annotated[StrictInt, Field(ge=1, le=10_000)] | None = None
    max_episode_tokens: Tokens | None = None
    template_options: Table | None = None
    brevity: Annotated[
        StrictBool | None, Field(description="Short replies are the aim, so it qualifies even if most are cut off.")
    ] = None


class TrainerChoice(Body):
    learning_rate: ranges.LearningRate | None = None
    lora_rank: ranges.LoraRank | None = None
    lora_alpha: ranges.LoraAlpha | None = None
    prompts_per_step: ranges.PromptsPerStep | None = None
    samples_per_prompt: ranges.SamplesPerPrompt | None = None
    temperature: ranges.Temperature | None = None
    kl_coefficient: ranges.KlCoefficient | None = None
    checkpoint_steps: Steps | None = None
    open: Annotated[list[Openable] | None, Field(description="What a launch may override.", max_length=50)] = None


class RuntimeChoice(Body):
    device: Literal["any", "cuda"] | None = None
    gpus: Annotated[StrictInt, Field(ge=1, le=MAX_GPUS, description="Of one worker. On a CPU, processes.")] | None = (
        None
    )
    grace_seconds: Annotated[StrictInt, Field(ge=1, le=3600)] | None = None


class SizeChoice(Body):
    tasks: Annotated[StrictInt, Field(ge=1, le=MAX_TASKS)] | None = None
    steps: Steps | None = None


class RecipeChoices(Body):
    """What is left out gets a default that suits the tasks, the grader and the model."""

    id: Annotated[str, AfterValidator(_recipe_name), Field(description="An id in use gets a new version.")]
    title: Label | None = None
    summary: Annotated[str, Field(max_length=2000)] = ""
    model: ModelChoice | None = None
    environment: EnvironmentChoice
    grader: GraderSpec | None = None
    prompt: PromptChoice = PromptChoice()
    trainer: TrainerChoice = TrainerChoice()
    warm_start: WarmStart | None = None
    harnesses: HarnessPlan | None = None
    runtime: RuntimeChoice = RuntimeChoice()
    defaults: SizeChoice = SizeChoice()
    qualification: SizeChoice = SizeChoice()
