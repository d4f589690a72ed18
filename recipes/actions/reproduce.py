"""Launches the recipe and settings of an earlier run, this console's or an imported one, again."""

import json
from typing import Any

from pydantic import ValidationError

from recipes.actions.launch import launch
from recipes.compile import JobRequest
from recipes.definition import Recipe, find_recipe
from recipes.models import Arm, ManagedRun
from recipes.plans.estimate import speeds_of
from recipes.queries.availability import availability_of
from recipes.queries.recipes import versions_of
from recipes.requests import Limits
from runs.evidence.bundle.layout import PROVENANCE
from runs.models import Run
from runs.protocol.vocabulary import RunKind
from runs.queries.sealed import document_of
from teams.models import Membership, Team
from teams.refusals import Conflict
from teams.validation import validated


def reproduce(member: Membership, run: Run, body: object, idempotency_key: str | None = None) -> Run:
    """The body may set limits. Only this console's own recipe is ever run, never anything that a bundle holds."""
    limits, job = validated(Limits, body), reproducible_job(run)
    asked: dict[str, Any] = {
        "recipe": job.recipe.id,
        "mode": job.mode,
        "name": f"Reproduction of {run.name}"[:200],
        "settings": _launch_settings(job),
        "controls": {"random_rewards": job.settings.random_rewards},
    }
    launched = launch(member, asked | limits.model_dump(mode="json", exclude_none=True), idempotency_key)
    if not job.settings.random_rewards:
        return launched
    # A control is only ever launched beside its real arm.
    return ManagedRun.objects.get(group=launched.managed.group, arm=Arm.RANDOM_REWARDS, run__parent=None).run


def _launch_settings(job: JobRequest) -> dict[str, Any]:
    """A sweep's winner was not trained on the validation tasks, so it is repeated as a sweep of one arm."""
    settings = job.settings.model_dump(exclude={"random_rewards", "sweep"})
    return settings | ({"validation_tasks": 1} if job.settings.sweep else {})


def reproducible_job(run: Run) -> JobRequest:
    """With this console's own copy of the recipe."""
    try:
        job = JobRequest.model_validate(_specification(run)["job"])
    except (
        FileNotFoundError,
        KeyError,
        TypeError,
        RecursionError,
        ValidationError,
        json.JSONDecodeError,
        UnicodeError,
    ):
        raise Conflict("Only the run of a recipe that this version of Heldout knows can be reproduced.") from None
    if job.candidate:
        raise Conflict("A bundle does not hold the candidate that was evaluated. Give it to `heldout evaluate` again.")
    if job.qualification:
        raise Conflict("A qualification is not reproduced. Qualify the recipe on this console instead.")
    if job.scores_validation or run.held_for:
        raise Conflict("Of a sweep, only the winner's run is reproduced, once it has been chosen.")
    recipe = _own_copy(run.team, job.recipe)
    qualified = speeds_of(availability_of(recipe)) if job.model_digest else None
    if qualified and qualified.model_digest != job.model_digest:
        raise Conflict(f"The folder {recipe.model.id} holds other files now, so it would be another experiment.")
    return job.model_copy(update={"recipe": recipe})


def _own_copy(team: Team, ran: Recipe) -> Recipe:
    """A team's recipe that came from another console has another team, and perhaps another version's number."""
    shipped = find_recipe(ran.id)
    known = [shipped] if shipped else [row.recipe for row in versions_of(team, ran.id)]
    if not known:
        raise Conflict(f"This console has no recipe {ran.id}.")
    for here in sorted(known, key=lambda recipe: recipe.id != ran.id):
        if here.model_copy(update={"id": ran.id, "team": ran.team}).digest == ran.digest:
            return here
    raise Conflict(f"This console's {known[0].id} differs from the one that ran, so it would be another experiment.")


def _specification(run: Run) -> Any:
    return json.loads(document_of(run, PROVENANCE))["specification"] if run.kind == RunKind.IMPORTED else run.spec
