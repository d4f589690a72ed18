"""Every way to start a run: launch, resume, qualify, reproduce and merge."""

import io
import json
from collections.abc import Callable
from importlib import resources
from typing import Any

from django.db import transaction
from pydantic import ValidationError

from environments.hub import TOKEN_SECRET
from recipes.compile import JobRequest
from recipes.definition import Recipe, find_recipe
from recipes.models import Arm, ManagedRun
from recipes.plans import Plan, plan_launch
from recipes.plans.custom import pin_to_training_worker, plan_command
from recipes.plans.managed import plan_qualification
from recipes.plans.plan import speeds_of
from recipes.plans.resume import plan_resume
from recipes.queries.availability import availability_of, availability_on
from recipes.queries.recipes import versions_of
from recipes.queries.trained import MERGES, Trained, get_trained
from recipes.requests import CommandLaunch, Limits, Qualifying, parse_launch
from recipes.runtime import NO_HUB_KERNELS
from recipes.usage import CARD_NAME, model_card
from runs.actions.launch import create_runs, lock_team
from runs.actions.storage import store_upload
from runs.evidence.bundle.layout import PROVENANCE
from runs.models import Run, Upload
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import RunKind
from runs.queries.sealed import document_of
from runs.queries.spending import blockers
from teams.access import require_role
from teams.models import Membership, Role, Team
from teams.refusals import Conflict, Refused, refuse_all
from teams.validation import validated

MAX_KEY_CHARACTERS = 255

MERGED_OUTPUTS = "merged/**"


def launch(member: Membership, body: object, idempotency_key: str | None = None) -> Run:
    """Start what a launch body asks for. With a key that was used before, return that launch's run."""
    require_role(member, Role.MEMBER)
    request = parse_launch(body)
    return launch_once(member, idempotency_key, request.model_dump(mode="json"), lambda: plan_launch(member, request))


def resume(member: Membership, run: Run, body: object, idempotency_key: str | None = None) -> Run:
    """Start a new run, linked to `run`, with its outputs. The body may set new limits."""
    require_role(member, Role.MEMBER)
    limits = validated(Limits, body)
    asked = {"resume": str(run.id)} | limits.model_dump(mode="json", exclude_unset=True)
    return launch_once(member, idempotency_key, asked, lambda: plan_resume(member, run, limits))


def _create_planned(member: Membership, plan: Plan) -> Run:
    if plan.problems:
        # Bad fields come first: the caller must fix them whatever the state of workers and budgets.
        refuse_all(sorted([*plan.problems, *blockers(member, plan.runs)], key=lambda problem: problem.status))
    create_runs(member, plan.runs)
    if plan.sweep:
        plan.sweep.save(force_insert=True)
    ManagedRun.objects.bulk_create(plan.managed)
    return plan.runs[0]


@transaction.atomic
def launch_once(member: Membership, key: str | None, asked: object, make_plan: Callable[[], Plan]) -> Run:
    """Creates the plan's runs, or returns the run that this idempotency key has already launched."""
    if key and len(key) > MAX_KEY_CHARACTERS:
        raise Refused(f"An Idempotency-Key is limited to {MAX_KEY_CHARACTERS} characters.", "Idempotency-Key")
    team, digest = lock_team(member), digest_of(asked)
    if key and (earlier := team.runs.filter(idempotency_key=key).first()):
        if earlier.request_digest != digest:
            raise Conflict(f"This key launched run {earlier.id}, with a different body.", "Idempotency-Key")
        return earlier
    plan = make_plan()
    plan.runs[0].idempotency_key, plan.runs[0].request_digest = key or None, digest
    return _create_planned(member, plan)


@transaction.atomic
def qualify(member: Membership, recipe: Recipe, body: object = None) -> Run:
    """Start the recipe's qualification run, or return the team's one that is under way. The body may set limits."""
    require_role(member, Role.MEMBER)
    limits = validated(Qualifying, body or {})
    lock_team(member)
    availability = availability_on(recipe, limits.cluster, limits.nodes)
    if not availability.workers:
        raise Conflict(f"{recipe.id} cannot qualify. {availability.reason}")
    if availability.qualifying and availability.qualifying.team_id == member.team_id:
        return availability.qualifying
    managed = plan_qualification(recipe, availability, limits.spending_limit)
    managed.run.time_limit = limits.time_limit or managed.run.time_limit
    return _create_planned(member, Plan(runs=[managed.run], managed=[managed]))


def reproduce(member: Membership, run: Run, body: object, idempotency_key: str | None = None) -> Run:
    """Launches an earlier or imported run's recipe and settings again. The body may set limits.

    Only this console's own recipe is ever run, never anything that a bundle holds.
    """
    limits, job = validated(Limits, body), _reproducible_job(run)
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


def _reproducible_job(run: Run) -> JobRequest:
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


def merge(member: Membership, run: Run, body: object, idempotency_key: str | None = None) -> Run:
    """Exports merged weights. That takes memory and time, so it is a run of its own. The body may set limits."""
    require_role(member, Role.MEMBER)
    limits, trained = validated(Limits, body).model_dump(mode="json", exclude_none=True), get_trained(run)
    if trained.is_whole:
        raise Conflict(f"{run.name} trained a whole model, so there is nothing to merge. Download it as it is.")
    trained.require_sound_evidence()
    card = store_upload(member, CARD_NAME, io.BytesIO(model_card(trained, merged=True).encode()))
    launch = validated(CommandLaunch, _merge_body(trained, card) | limits)
    return launch_once(
        member,
        idempotency_key,
        {MERGES: str(run.id)} | limits,
        lambda: pin_to_training_worker(plan_command(member, launch)),
    )


def _merge_body(trained: Trained, card: Upload) -> dict[str, Any]:
    run, model = trained.run, trained.recipe.model
    inputs = [
        {"name": "adapter", "run": str(run.id), "path": f"{trained.folder}/*"},
        {"name": "card", "upload": str(card.id)},
        *([{"name": "model", "folder": model.folder}] if model.folder else []),
    ]
    config = {MERGES: str(run.id), "base": model.id, "revision": model.revision, "adapter": trained.folder}
    if trained.recipe.trainer.method == "qlora":
        config["method"] = "qlora"
    # A folder can change, and the adapter fits only the weights that it was trained on.
    described = trained.manifest.provenance.get("model")
    if model.folder and isinstance(described, dict) and "digest" in described:
        config["digest"] = str(described["digest"])
    return {
        "name": f"Merged weights of {run.name}"[:200],
        "model_label": model.id[:200],
        "command": ["python", "-c", resources.files("training").joinpath("merge.py").read_text("utf-8")],
        "config": config,
        "env": {"HF_HUB_DISABLE_PROGRESS_BARS": "1", **NO_HUB_KERNELS},
        "secrets": [TOKEN_SECRET] if model.gated else [],
        "inputs": inputs,
        "outputs": [MERGED_OUTPUTS],
        "grace_seconds": 0,
    }
