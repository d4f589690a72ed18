import time
from uuid import UUID

from django.db.models import Count, Q, QuerySet
from django.shortcuts import get_object_or_404

from environments.adapters.registry import adapter_named
from environments.graders.spec import GraderSpec
from environments.packages.archive import PACKAGES_INPUT
from environments.packages.queries import package_inputs
from recipes.building.choices import EnvironmentChoice
from recipes.building.defaults import default_choices
from recipes.building.environment import chosen_tasks, task_source
from recipes.models import Play, PlayStatus
from recipes.queries.recipes import inputs_of, recipe_of
from recipes.requests import PlayRequest, PlaySetup
from recipes.runtime import TRAINING_LABEL, unmet_need
from runs.models import Worker
from runs.queries.workers import online_workers
from teams.models import Membership
from teams.refusals import Conflict, Refused, TooOften

PLAYS_PER_WORKER = 8
ENVIRONMENT_INPUTS = (PACKAGES_INPUT, "tasks", "grader")
ANSWER_SECONDS = 3
NEEDS_A_HARNESS = "These tasks are worked by an agent in a sandbox, so they cannot be played here."


def plays_of(member: Membership) -> QuerySet[Play]:
    return Play.objects.filter(member=member)


def get_play(member: Membership, play_id: UUID) -> Play:
    play = get_object_or_404(plays_of(member).select_related("worker"), pk=play_id)
    if reason := why_closed(play):
        play.status, play.reason = PlayStatus.CLOSED, reason
    return play


def why_closed(play: Play) -> str | None:
    if play.status == PlayStatus.CLOSED:
        return play.reason
    return None if online_workers().filter(pk=play.worker_id).exists() else "Its worker has gone offline."


def answered(play: Play) -> Play:
    """Most moves take milliseconds, which is not worth a round of polling."""
    deadline = time.monotonic() + ANSWER_SECONDS
    while Play.objects.filter(pk=play.pk, status=PlayStatus.WORKING).exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    return get_play(play.member, play.pk)


def setup_for(member: Membership, request: PlayRequest) -> PlaySetup:
    setup = _recipe_setup(member, request.recipe) if request.recipe else _catalog_setup(member, request.environment)
    if adapter_named(setup.source.adapter).needs_harness:
        raise Conflict(NEEDS_A_HARNESS)
    return setup


def _recipe_setup(member: Membership, recipe_id: str) -> PlaySetup:
    recipe = recipe_of(member.team, recipe_id)
    if recipe is None:
        raise Refused(f"There is no recipe {recipe_id!r}.", "recipe")
    inputs = [item for item in inputs_of(recipe) if item.name in ENVIRONMENT_INPUTS]
    return PlaySetup(
        source=recipe.environment,
        grader=recipe.grader,
        max_turns=recipe.prompt.max_turns,
        inputs=inputs,
        system_prompt=recipe.prompt.system,
        model=recipe.model,
    )


def _catalog_setup(member: Membership, entry_id: str | None) -> PlaySetup:
    """With the recipe builder's defaults."""
    choice = EnvironmentChoice(catalog=entry_id)
    try:
        tasks = chosen_tasks(member.team, choice)
        source = task_source(tasks, choice)
    except Refused as refusal:
        raise Refused(refusal.message, "environment") from None
    grader = GraderSpec.model_validate(default_choices(tasks)["grader"])
    return PlaySetup(source=source, grader=grader, inputs=package_inputs(member.team, [source.settings]))


def worker_for(setup: PlaySetup) -> Worker:
    hosting = Count("plays", filter=~Q(plays__status=PlayStatus.CLOSED))
    taking = online_workers().filter(draining=False, labels__has_key=TRAINING_LABEL)
    workers = list(taking.annotate(hosting=hosting).order_by("hosting"))
    if not workers:
        raise Conflict("Playing needs an online worker with the `train` extra, and none is taking work.")
    unmet = {worker: unmet_need(setup.source, setup.grader, worker.labels, worker.folders) for worker in workers}
    worker = next((worker for worker in workers if not unmet[worker]), None)
    if worker is None:
        raise Conflict(str(unmet[workers[0]]))
    if worker.hosting >= PLAYS_PER_WORKER:
        raise TooOften(f"A worker hosts up to {PLAYS_PER_WORKER} plays, and all are taken. Try again in a few minutes.")
    return worker
