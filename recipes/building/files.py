"""A recipe as a TOML or JSON file. Saving an exported file gives the same recipe again."""

import json
import tomllib
from copy import deepcopy
from typing import Any, Literal

import tomlkit

from environments.adapters.registry import adapter_named
from recipes.definition import Model, Part, Recipe, TaskSource, settings_of
from recipes.queries.recipes import name_of
from runs.protocol.text import storable
from teams.refusals import Conflict, Refused, TooLarge

MAX_FILE_BYTES = 2 * 1024 * 1024
Format = Literal["toml", "json"]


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
    choices = {
        "id": name_of(recipe.id),
        "title": recipe.title,
        "summary": recipe.summary,
        "model": _model(recipe.model),
        "environment": _environment(recipe.environment),
        "grader": recipe.grader.model_dump(mode="json", exclude_none=True),
        "prompt": _settings(recipe.prompt),
        "trainer": _settings(recipe.trainer),
        "warm_start": recipe.warm_start and recipe.warm_start.model_dump(exclude_none=True, exclude={"sha256"}),
        "harnesses": recipe.harnesses and recipe.harnesses.model_dump(exclude_none=True),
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


def _settings(table: Part) -> dict[str, Any]:
    return {name: deepcopy(value) for name in settings_of(type(table)) if (value := getattr(table, name)) is not None}


def _model(model: Model) -> dict[str, Any]:
    if model.adapter:
        return {"run": model.adapter.run}
    return {"folder": model.folder} if model.folder else {"id": model.id, "revision": model.revision}


def _environment(source: TaskSource) -> dict[str, Any]:
    if adapter_named(source.adapter).reads_task_sets and "sha256" in source.settings:
        return {"task_set": source.settings["sha256"]}
    return {"adapter": source.adapter, "name": source.name, "settings": source.settings}
