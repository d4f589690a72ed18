"""Finds recipes by name. Every team has the shipped ones, and no team has another's."""

import re
from uuid import UUID

from django.db.models import Exists, OuterRef, QuerySet
from django.http import Http404

from environments.adapters.registry import adapter_named
from environments.models import TaskSet
from recipes.definition import Recipe, all_recipes, find_recipe
from recipes.models import TeamRecipe
from runs.protocol.spec import Input
from teams.models import Membership, Team

MODEL_INPUT = "model"
LISTED_OLDER_VERSIONS = 500


def recipes_of(team: Team) -> list[Recipe]:
    """The team's own in their newest versions, the last saved first, and then the shipped ones."""
    newest = TeamRecipe.objects.filter(team=team, archived=False).order_by("name", "-version").distinct("name")
    return [*(row.recipe for row in sorted(newest, key=lambda row: -row.pk)), *all_recipes()]


def older_versions_of(team: Team) -> list[Recipe]:
    """The last saved of those that a newer version has replaced."""
    newer = TeamRecipe.objects.filter(team=team, name=OuterRef("name"), version__gt=OuterRef("version"))
    older = TeamRecipe.objects.filter(Exists(newer), team=team, archived=False).order_by("-pk")
    return [row.recipe for row in older[:LISTED_OLDER_VERSIONS]]


def recipe_of(team: Team, recipe_id: str) -> Recipe | None:
    """A name without `@version` means the newest."""
    if shipped := find_recipe(recipe_id):
        return shipped
    row = stored_recipe(team, recipe_id)
    return row.recipe if row else None


def get_recipe(member: Membership, recipe_id: str) -> Recipe:
    if recipe := recipe_of(member.team, recipe_id):
        return recipe
    raise Http404


def versions_of(team: Team, recipe_id: str) -> QuerySet[TeamRecipe]:
    """Newest first. A shipped recipe has none."""
    return (
        TeamRecipe.objects.filter(team=team, name=name_of(recipe_id)).select_related("created_by").order_by("-version")
    )


def stored_recipe(team: Team, recipe_id: str) -> TeamRecipe | None:
    parts = re.fullmatch(r"[a-z0-9.-]+(?:@([0-9]{1,9}))?", recipe_id)
    if parts is None:
        return None
    versions = versions_of(team, recipe_id)
    return (versions.filter(version=int(parts[1])) if parts[1] else versions).first()


def task_set_of(team: Team, recipe: Recipe) -> TaskSet | None:
    row = stored_recipe(team, recipe.id) if recipe.team else None
    return row.task_set if row else None


def name_of(recipe_id: str) -> str:
    return recipe_id.partition("@")[0]


def inputs_of(recipe: Recipe) -> list[Input]:
    """What a job of the recipe finds under `$HELDOUT_INPUTS`."""
    data = (adapter_named(each.environment.adapter).folder for each in recipe.by_environment().values())
    folders = recipe.folders | {folder: folder for folder in data if folder}
    inputs = [Input(name=name, folder=folder, origin=f"folder {folder}") for name, folder in folders.items()]
    if recipe.team and recipe.inputs:
        name, _, version = recipe.id.partition("@")
        stored = TeamRecipe.objects.get(team=UUID(recipe.team), name=name, version=int(version)).inputs
        inputs += [Input.model_validate(item) for item in stored if item["name"] in recipe.inputs]
    return inputs
