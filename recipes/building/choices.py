"""What a team says to build a recipe: the body of the API's request, the builder's form, and a file."""

import re
from typing import Annotated, Any, Self
from uuid import UUID

from pydantic import AfterValidator, BaseModel, Field, create_model, model_validator

from environments.graders.spec import GraderSpec
from environments.harnesses.plan import HarnessPlan
from recipes.definition import Prompt, RecipeRuntime, Size, Trainer, input_type, settings_of
from recipes.warm_start import WarmStart
from runs.protocol.fields import Label
from teams.validation import Body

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


def _choice_of(name: str, model: type[BaseModel]) -> Any:
    """The settings of one of a recipe's tables, each of which may be left out."""
    fields: dict[str, Any] = {
        key: (input_type(field) | None, Field(None, title=field.title, description=field.description))
        for key, field in settings_of(model).items()
    }
    return create_model(name, __base__=Body, **fields)


PromptChoice: Any = _choice_of("PromptChoice", Prompt)
TrainerChoice: Any = _choice_of("TrainerChoice", Trainer)
RuntimeChoice: Any = _choice_of("RuntimeChoice", RecipeRuntime)
SizeChoice: Any = _choice_of("SizeChoice", Size)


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
