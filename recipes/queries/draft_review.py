"""A draft's review step: the preview of the launch that it plans."""

from dataclasses import dataclass, replace
from decimal import Decimal

from recipes.models import Draft
from recipes.queries.catalog import entry_of
from recipes.queries.drafts import launch_body
from recipes.queries.preview import Preview, preview
from recipes.queries.recipes import recipe_of
from runs.protocol.billing import seconds_bought
from runs.queries.workers import online_workers
from teams.models import Membership
from teams.refusals import Refused

# Limits, budget and environment are checked alike for every command, and a draft has none yet.
_ANY_COMMAND = {"command": ["true"]}


@dataclass(frozen=True)
class Allowance:
    """How long the planned limit lasts on the dearest worker that is online."""

    seconds: float
    price_per_hour: Decimal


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


def allowance_of(limit: Decimal | None) -> Allowance | None:
    price = max((worker.price_per_hour for worker in online_workers()), default=Decimal(0))
    seconds = limit and seconds_bought(limit, price)
    return Allowance(float(seconds), price) if seconds else None
