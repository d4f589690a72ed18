"""A member's drafts and saved environments. Planning needs no role, because it reserves no compute and no money."""

from typing import Any

from django.db import transaction
from django.shortcuts import get_object_or_404

from environments.catalog import Entry, find_entry
from recipes.actions.launch import launch
from recipes.models import Draft, SavedEnvironment
from recipes.queries.catalog import entry_of
from recipes.queries.drafts import contradictions, drafts_of, launch_body
from recipes.queries.recipes import recipe_of
from recipes.requests import DraftChange, DraftChoices, Seen, choices_in
from runs.models import Run
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused, refuse_all
from teams.validation import validated

MAX_DRAFTS = 10_000


class VersionConflict(Conflict):
    def __init__(self, draft: Draft) -> None:
        super().__init__(f"This draft was changed elsewhere, and is now at version {draft.version}.", "version")
        self.draft = draft


def create_draft(member: Membership, body: object) -> Draft:
    choices = validated(DraftChoices, body).model_dump(exclude_unset=True)
    _require_known(member, choices)
    recipe = recipe_of(member.team, choices.get("recipe") or "")
    entry = (recipe and entry_of(recipe)) or find_entry(choices.get("environment") or "")
    implied = {"environment": entry.id, "mode": entry.default_mode} if entry else {}
    return _create(member, DraftChoices(**implied | choices))


def import_draft(member: Membership, document: object) -> Draft:
    """Always a new draft. An environment or recipe that this console lacks is kept, and the review says so."""
    return _create(member, choices_in(document))


def _create(member: Membership, choices: DraftChoices) -> Draft:
    if drafts_of(member).count() >= MAX_DRAFTS:
        raise Conflict(f"An account keeps at most {MAX_DRAFTS:,} drafts in a team. Delete some first.")
    values = choices.model_dump(include=set(DraftChoices.model_fields))
    return Draft.objects.create(user=member.user, team=member.team, **values)


@transaction.atomic
def change_draft(member: Membership, draft: Draft, body: object) -> Draft:
    change = validated(DraftChange, body)
    draft = get_object_or_404(drafts_of(member).select_for_update(), pk=draft.pk)
    sent = change.model_dump(exclude_unset=True, exclude={"version"})
    changed = {name: value for name, value in sent.items() if value != getattr(draft, name)}
    # A save that is sent again, because its answer was lost, overwrites nothing.
    if not changed:
        return draft
    _require_seen(draft, change)
    _require_known(member, changed)
    for name, value in changed.items():
        setattr(draft, name, value)
    draft.version += 1
    draft.save()
    return draft


def delete_draft(member: Membership, draft: Draft) -> None:
    drafts_of(member).filter(pk=draft.pk).delete()


def launch_draft(member: Membership, draft: Draft, body: object, idempotency_key: str | None = None) -> Run:
    """The body may name the version that was reviewed. The draft is kept."""
    require_role(member, Role.MEMBER)
    _require_seen(draft, validated(Seen, body))
    if not draft.recipe:
        raise Conflict("This draft has no recipe, so it needs a command. Launch it as a custom run.", "recipe")
    refuse_all(contradictions(draft))
    return launch(member, launch_body(draft), idempotency_key)


def _require_seen(draft: Draft, seen: Seen) -> None:
    if seen.version not in (None, draft.version):
        raise VersionConflict(draft)


def _require_known(member: Membership, choices: dict[str, Any]) -> None:
    if choices.get("environment") and not find_entry(choices["environment"]):
        raise Refused(f"The catalog has no environment {choices['environment']!r}.", "environment")
    if choices.get("recipe") and not recipe_of(member.team, choices["recipe"]):
        raise Refused(f"There is no recipe {choices['recipe']!r}.", "recipe")


def set_saved(member: Membership, entry: Entry, saved: bool) -> None:
    row: dict[str, Any] = {"user": member.user, "team": member.team, "environment": entry.id}
    if saved:
        SavedEnvironment.objects.get_or_create(**row)
    else:
        SavedEnvironment.objects.filter(**row).delete()
