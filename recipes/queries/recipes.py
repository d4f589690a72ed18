import re
from typing import Any
from uuid import UUID

from django.db.models import Exists, OuterRef, QuerySet
from django.http import Http404
from django.shortcuts import get_object_or_404

from environments.catalog import find_entry
from environments.models import TaskSet
from recipes.definition import Recipe, all_recipes, find_recipe
from recipes.models import Draft, TeamRecipe
from recipes.requests import FORMAT, FORMAT_VERSION, DraftChoices
from runs.protocol.spec import Input, money_text
from teams.models import Membership, Team

# MERGED recipes.py: The only ways from a name to a recipe. Every team has the shipped ones, and no team has another's.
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
    folder = recipe.model.folder
    inputs = [Input(name=MODEL_INPUT, folder=folder, origin=f"folder {folder}")] if folder else []
    if recipe.team and recipe.inputs:
        name, _, version = recipe.id.partition("@")
        stored = TeamRecipe.objects.get(team=UUID(recipe.team), name=name, version=int(version)).inputs
        inputs += [Input.model_validate(item) for item in stored if item["name"] in recipe.inputs]
    return inputs


# MERGED drafts.py: The only ways from a request to a draft. Even a teammate's is not found.
def drafts_of(member: Membership) -> QuerySet[Draft]:
    return Draft.objects.filter(user=member.user, team=member.team).order_by("-updated_at")


def get_draft(member: Membership, draft_id: UUID) -> Draft:
    return get_object_or_404(drafts_of(member), pk=draft_id)


def title_of(draft: Draft) -> str:
    entry = find_entry(draft.environment or "")
    return draft.name or (entry.name if entry else draft.environment) or "Untitled draft"


def choices_of(draft: Draft) -> dict[str, Any]:
    choices = {name: getattr(draft, name) for name in DraftChoices.model_fields}
    return choices | {"spending_limit": draft.spending_limit and money_text(draft.spending_limit)}


def exported(draft: Draft) -> dict[str, Any]:
    return {"format": FORMAT, "format_version": FORMAT_VERSION, **choices_of(draft)}


def launch_body(draft: Draft, *, own_command: bool = False) -> dict[str, Any]:
    """The draft as a launch body. One that is not for a recipe still lacks its command."""
    body = choices_of(draft)
    if draft.recipe and not own_command:
        body |= {"environment": None, "model_label": None, "task_target": None}
        body["settings"] = draft.task_target and {"tasks": draft.task_target}
    else:
        body["recipe"] = None
    return {name: value for name, value in body.items() if value}
