"""What depends on something that is about to be deleted."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from django.db.models import Q, QuerySet
from django.shortcuts import get_object_or_404

from environments.models import GraderFile, Package, TaskSet
from environments.packages.store import UNUSED_DAYS
from recipes.definition import WARM_START_FOLDER, Recipe
from recipes.models import ManagedRun, TeamRecipe
from recipes.queries.recipes import get_recipe, name_of, versions_of
from runs.evidence.wording import counted, some_of
from runs.models import Run, Upload
from runs.protocol.spec import Input
from runs.protocol.vocabulary import Status
from runs.queries.access import get_run
from teams.models import Membership, Team

Deletable = Run | Recipe | TaskSet | GraderFile | Package | Upload
LISTED_RUNS = 20


@dataclass(frozen=True)
class Dependent:
    kind: Literal["run", "recipe", "sweep"]
    # None for a row that stands for several.
    id: str | None
    name: str
    effect: str
    # Then nothing can be deleted until it has ended or is gone.
    blocks: bool = False


@dataclass(frozen=True)
class Dependents:
    # Those that block come first.
    dependents: list[Dependent] = field(default_factory=list)
    # What goes with it, and what stays.
    notes: list[str] = field(default_factory=list)
    # Why it cannot be deleted at all for now.
    obstacle: str | None = None


def get_deletable(member: Membership, **path: Any) -> Deletable:
    """By the one id in a route's address."""
    [(name, value)] = path.items()
    if name == "run_id":
        return get_run(member, value)
    if name == "recipe_id":
        return get_recipe(member, value)
    model: Any = {"task_set_id": TaskSet, "grader_id": GraderFile, "package_id": Package, "upload_id": Upload}[name]
    return get_object_or_404(model, team=member.team, pk=value)


def name_in_words(thing: Deletable) -> str:
    if isinstance(thing, Recipe):
        return name_of(thing.id)
    return thing.path if isinstance(thing, Upload) else thing.name


def dependents_of(team: Team, thing: Deletable) -> Dependents:
    if isinstance(thing, Run):
        found, notes, obstacle = list(_of_run(thing)), list(_notes_on_run(thing)), _why_not_ended(thing)
    elif isinstance(thing, Recipe):
        found = list(_runs(runs_of_recipe(team, thing), "It can no longer be resumed or cloned."))
        notes = ["All its versions go, with the examples of a warm start. The evidence of its runs still describes it."]
        obstacle = None if thing.team else f"{thing.id} comes with Heldout, so it cannot be removed."
    else:
        found, notes, obstacle = list(_of_file(team, thing.key)), list(_notes_on_file(thing)), None
    found.sort(key=lambda each: not each.blocks)
    if obstacle is None and found and found[0].blocks:
        obstacle = f"The {found[0].kind} {found[0].name} uses {name_in_words(thing)}. {found[0].effect}"
    return Dependents(found, notes, obstacle)


def runs_of_recipe(team: Team, recipe: Recipe) -> QuerySet[Run]:
    return team.runs.filter(managed__recipe_id__startswith=f"{name_of(recipe.id)}@")


def warm_start_files(team: Team, recipe: Recipe) -> list[Upload]:
    """The examples that were stored for this recipe, and that no other recipe, and no other's run, has come to use."""
    versions = versions_of(team, recipe.id)
    inputs = (Input.model_validate(item) for items in versions.values_list("inputs", flat=True) for item in items)
    keys = {file.key for item in inputs if item.name == WARM_START_FOLDER for file in item.files}
    other_runs = team.runs.exclude(pk__in=runs_of_recipe(team, recipe))
    other_recipes = team.recipes.exclude(pk__in=versions)
    return [
        upload
        for upload in team.uploads.filter(key__in=keys)
        if not other_runs.filter(spec__icontains=upload.key).exists()
        and not other_recipes.filter(inputs__icontains=upload.key).exists()
    ]


def _why_not_ended(run: Run) -> str | None:
    if run.ingested_at:
        return None
    if run.status == Status.LOST:
        return f"{run.name} is lost, and may still report. Stop or release it first."
    return f"{run.name} has not ended. Stop it first."


def _of_file(team: Team, key: str, *, also: Q | None = None) -> Iterator[Dependent]:
    """`key` may be the start of several. Keys are random, so it is found wherever a specification has it."""
    recipes = TeamRecipe.objects.filter(team=team, inputs__icontains=key).values_list("name", flat=True)
    for name in recipes.order_by("name").distinct():
        yield Dependent("recipe", name, name, "Delete the recipe first.", blocks=True)
    users = team.runs.filter(Q(spec__icontains=key) | (also or Q()))
    yield from _runs(users, "It keeps its results, and can no longer be run again from these files.")


def _runs(runs: QuerySet[Run], effect: str) -> Iterator[Dependent]:
    for blocks in (True, False):
        some = runs.filter(ingested_at__isnull=blocks).order_by("-created_at")
        sentence = "It has not ended. Wait for it, or stop it." if blocks else effect
        for run_id, name in some.values_list("id", "name")[:LISTED_RUNS]:
            yield Dependent("run", str(run_id), name, sentence, blocks)
        if (more := some.count() - LISTED_RUNS) > 0:
            yield Dependent("run", None, counted(more, "more run"), sentence, blocks)


def _of_run(run: Run) -> Iterator[Dependent]:
    yield from _of_file(run.team, f"runs/{run.id}/", also=Q(parent=run))
    managed = ManagedRun.objects.filter(run=run).select_related("sweep", "qualification").first()
    if managed and managed.sweep:
        sweep = managed.sweep
        busy = sweep.decided_at is None or sweep.parts.filter(run__ingested_at=None).exists()
        effect = "It has not ended. Stop it first." if busy else "Its table of arms goes. Its other runs stay."
        yield Dependent("sweep", str(sweep.id), sweep.name, effect, blocks=busy)
    if managed and managed.is_qualification:
        # They may be another team's, so they are not named.
        if run.awaited_by.filter(status=Status.QUEUED).exists():
            yield Dependent("run", None, "that waits for it", "Wait until that has started.", blocks=True)
        if hasattr(managed, "qualification") and managed.qualification.passed:
            yield Dependent("recipe", managed.recipe_id, managed.recipe_id, "It may have to qualify again.")


def _notes_on_run(run: Run) -> Iterator[str]:
    yield "Its attempts, traces, metrics, log, outputs and evidence go. Bundles that were exported still verify."
    if hasattr(run, "evidence") and run.evidence.share_id:
        yield "The link to its report stops working."
    yield "Its charges and its audit entries stay, and it still counts as a look at its held-out tasks."
    spec = json.dumps(run.spec)
    if uploads := {path for path, key in run.team.uploads.values_list("path", "key") if key in spec}:
        yield f"The uploads that it was given stay until they are deleted too: {some_of(uploads)}."
    taught = run.team.recipes.filter(inputs__contains=[{"name": WARM_START_FOLDER, "origin": f"run {run.id}"}])
    if names := set(taught.values_list("name", flat=True)):
        yield f"A copy of its passed attempts stays in the warm start of {some_of(names)}."


def _notes_on_file(file: TaskSet | GraderFile | Package | Upload) -> Iterator[str]:
    if isinstance(file, TaskSet):
        yield "Runs keep the tasks that they were given, in their attempts, until they are deleted too."
        if "run" in file.report and (check := file.team.runs.filter(pk=file.report["run"]).first()):
            yield f"A copy stays among the outputs of the run that checked it: {check.name}, {check.id}."
        if uploads := [path for path in file.team.uploads.values_list("path", flat=True) if path in file.origin]:
            yield f"The uploads that it was made from stay until they are deleted too: {some_of(set(uploads))}."
    elif isinstance(file, Package):
        yield "A copy stays among the outputs of the run that installed it, until that is deleted too."
        yield f"A worker keeps its Python environment until it builds another, {UNUSED_DAYS} days after the last use."
    elif isinstance(file, Upload) and (sets := file.team.task_sets.filter(origin__contains=file.path)):
        yield f"Task sets that were made from it have their own copy: {some_of([each.name for each in sets])}."
