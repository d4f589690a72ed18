"""The choices that build a recipe: the API's body, the builder's form, and a TOML or JSON file.

Saving an exported file gives the same recipe again.
"""

import json
import re
import tomllib
from copy import deepcopy
from typing import Annotated, Any, Literal, Self
from uuid import UUID

import tomlkit
from pydantic import AfterValidator, BaseModel, Field, create_model, model_validator

from environments.adapters.registry import adapter_named
from environments.graders.spec import GraderSpec
from environments.harnesses.definition import HarnessPlan
from recipes.definition import (
    MAX_ENVIRONMENTS,
    Distillation,
    Evaluation,
    MixMember,
    Model,
    Prompt,
    Recipe,
    RecipeRuntime,
    Size,
    TaskSource,
    Trainer,
    WarmStart,
    input_type,
    settings_of,
)
from recipes.modalities import Modality
from recipes.queries.recipes import name_of
from runs.protocol.fields import Label
from runs.protocol.manifest import ValidationPlan
from runs.protocol.text import storable
from teams.refusals import Conflict, Refused, TooLarge
from teams.validation import Body

Table = Annotated[dict[Label, Any], Field(max_length=200)]

MAX_FILE_BYTES = 2 * 1024 * 1024
Format = Literal["toml", "json"]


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
    package: Annotated[
        Label | None, Field(description="The name, id or hash of one of the team's. By default, the newest that fits.")
    ] = None
    media: Annotated[
        list[Modality] | None,
        Field(max_length=2, description="What it shows besides text, if its adapter cannot tell."),
    ] = None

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


ValidationChoice: Any = _choice_of("ValidationChoice", ValidationPlan)

EvaluationChoice: Any = _choice_of("EvaluationChoice", Evaluation)


class GuardChoice(EnvironmentChoice):
    label: Annotated[
        Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,64}$")] | None,
        Field(description="What its attempts and its verdict go by. By default, the name of its tasks."),
    ] = None
    grader: GraderSpec | None = None
    prompt: PromptChoice = PromptChoice()


class MixChoice(GuardChoice):
    """What its `grader` and `prompt` leave out is taken from the recipe's."""

    weight: Annotated[float, Field(gt=0, le=1e6, strict=True, description="Its share of the training prompts.")] = 1.0


class RecipeChoices(Body):
    """What is left out gets a default that suits the tasks, the grader and the model."""

    id: Annotated[str, AfterValidator(_recipe_name), Field(description="An id in use gets a new version.")]
    title: Label | None = None
    summary: Annotated[str, Field(max_length=2000)] = ""
    model: ModelChoice | None = None
    environment: EnvironmentChoice | None = None
    environments: Annotated[
        list[MixChoice], Field(max_length=MAX_ENVIRONMENTS, description="In place of `environment`, to train on a mix.")
    ] = []
    guards: Annotated[
        list[GuardChoice], Field(max_length=MAX_ENVIRONMENTS, description="Scored before and after, never trained on.")
    ] = []
    grader: GraderSpec | None = None
    prompt: PromptChoice = PromptChoice()
    trainer: TrainerChoice = TrainerChoice()
    warm_start: WarmStart | None = None
    distillation: Distillation | None = None
    harnesses: HarnessPlan | None = None
    validation: ValidationChoice | None = None
    evaluation: EvaluationChoice = EvaluationChoice()
    runtime: RuntimeChoice = RuntimeChoice()
    defaults: SizeChoice = SizeChoice()
    qualification: SizeChoice = SizeChoice()


def read_recipe_file(content: bytes) -> Any:
    if len(content) > MAX_FILE_BYTES:
        raise TooLarge("A recipe's file is limited to 2 MiB.", "file")
    kind = "text in UTF-8 or UTF-16"
    try:
        text = content.decode(json.detect_encoding(content))
        kind = "JSON" if text.lstrip().startswith("{") else "TOML"
        # TOML has dates, which no table of settings can hold.
        return storable(json.loads(text if kind == "JSON" else json.dumps(tomllib.loads(text), default=str)))
    except (ValueError, RecursionError) as error:
        raise Refused(f"The file is not {kind}: {error}.", "file") from None


def choices_of(recipe: Recipe) -> dict[str, Any]:
    """The `RecipeChoices` that give this recipe, with nothing left to a default."""
    mix = {"environments": list(map(_member, recipe.environments)), "guards": list(map(_member, recipe.guards)) or None}
    choices = {
        "id": name_of(recipe.id),
        "title": recipe.title,
        "summary": recipe.summary,
        "model": _model(recipe.model),
        **(mix if recipe.environments else {"environment": _environment(recipe.environment), **_scoring(recipe)}),
        "trainer": _settings(recipe.trainer),
        "warm_start": recipe.warm_start
        and recipe.warm_start.model_dump(exclude_none=True, exclude={"sha256", "served", "gated"}),
        "distillation": recipe.distillation and _settings(recipe.distillation),
        "harnesses": recipe.harnesses and recipe.harnesses.model_dump(exclude_none=True),
        "validation": recipe.validation and _settings(recipe.validation),
        "evaluation": None if recipe.evaluation == Evaluation() else _settings(recipe.evaluation),
        "runtime": _settings(recipe.runtime),
        "defaults": _settings(recipe.defaults),
        "qualification": _settings(recipe.qualification),
    }
    return {name: value for name, value in choices.items() if value is not None}


def recipe_text(recipe: Recipe, kind: Format) -> str:
    if kind == "json":
        return json.dumps(choices_of(recipe), indent=2, ensure_ascii=False) + "\n"
    try:
        return tomlkit.dumps(choices_of(recipe))
    except (TypeError, ValueError):
        raise Conflict("One of this recipe's settings is null, which TOML cannot hold. Export it as JSON.") from None


def _settings(table: BaseModel) -> dict[str, Any]:
    return {name: deepcopy(value) for name in settings_of(type(table)) if (value := getattr(table, name)) is not None}


def _scoring(owner: Recipe | MixMember) -> dict[str, Any]:
    return {"grader": owner.grader.model_dump(mode="json", exclude_none=True), "prompt": _settings(owner.prompt)}


def _member(member: MixMember) -> dict[str, Any]:
    weight = {"weight": member.weight} if member.weight else {}
    return {"label": member.name, **_environment(member.environment), **weight, **_scoring(member)}


def _model(model: Model) -> dict[str, Any]:
    if model.adapter:
        return {"run": model.adapter.run}
    return {"folder": model.folder} if model.folder else {"id": model.id, "revision": model.revision}


def _environment(source: TaskSource) -> dict[str, Any]:
    if adapter_named(source.adapter).reads_task_sets and "sha256" in source.settings:
        return {"task_set": source.settings["sha256"]}
    media = {"media": list(source.media)} if source.media else {}
    return {"adapter": source.adapter, "name": source.name, "settings": source.settings, **media}
