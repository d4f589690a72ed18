"""A member's drafts, and the launch that each plans. Nobody else can find one, not even a teammate."""

from dataclasses import replace
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from environments.catalog import find_entry
from recipes.models import Draft
from recipes.queries.catalog import entry_of
from recipes.queries.preview import Preview, preview
from recipes.queries.recipes import recipe_of
from recipes.requests import DRAFT_FORMAT, DRAFT_FORMAT_VERSION, DraftChoices
from runs.protocol.spec import money_text
from teams.models import Membership
from teams.refusals import Refused

# Limits, budget and environment are checked alike for every command, and a draft has none yet.
_ANY_COMMAND = {"command": ["true"]}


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
    return {"format": DRAFT_FORMAT, "format_version": DRAFT_FORMAT_VERSION, **choices_of(draft)}


def launch_body(draft: Draft, *, own_command: bool = False) -> dict[str, Any]:
    """The draft as a launch body. One that is not for a recipe still lacks its command."""
    body = choices_of(draft)
    if draft.recipe and not own_command:
        body |= {"environment": None, "model_label": None, "task_target": None}
        body["settings"] = draft.task_target and {"tasks": draft.task_target}
    else:
        body["recipe"] = None
    return {name: value for name, value in body.items() if value}


def review(member: Membership, draft: Draft) -> Preview:
    result = preview(member, launch_body(draft) | ({} if draft.recipe else _ANY_COMMAND))
    return replace(result, blockers=[*contradictions(draft), *result.blockers])


def contradictions(draft: Draft) -> list[Refused]:
    """A recipe fixes its model and environment, and a launch must not quietly run other ones than were planned."""
    recipe = recipe_of(draft.team, draft.recipe or "")
    if recipe is None:
        return []
    problems = []
    entry = entry_of(recipe)
    if draft.environment not in (None, entry and entry.id):
        sentence = f"{recipe.id} runs {recipe.environment.label}, not this environment. Choose your own command."
        problems.append(Refused(sentence, "environment"))
    if draft.model_label not in (None, recipe.model.id, recipe.model.id.rpartition("/")[2]):
        sentence = f"{recipe.id} runs {recipe.model.id}, not {draft.model_label}."
        problems.append(Refused(f"{sentence} Clear the model label, or choose your own command.", "model_label"))
    return problems
