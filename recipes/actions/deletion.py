"""Deletes a run, recipe, task set, grader, package or upload for good."""

from functools import partial

from django.db import transaction
from django.http import Http404

from environments.models import GraderFile, Package, TaskSet
from recipes.definition import Recipe
from recipes.models import ManagedRun
from recipes.queries.dependents import Deletable, dependents_of, name_in_words, runs_of_recipe, warm_start_files
from recipes.queries.recipes import versions_of
from runs.actions.deletion import discard_file, discard_run, remove_unused_media
from runs.actions.launch import lock_team
from runs.actions.media import release_media
from runs.models import Run, Upload
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role
from teams.refusals import Conflict

_ACTIONS = {
    TaskSet: "task_set.delete",
    GraderFile: "grader_file.delete",
    Package: "package.delete",
    Upload: "upload.delete",
}


@transaction.atomic
def delete(member: Membership, thing: Deletable, *, force: bool = False) -> None:
    """Without `force`, anything that depends on it is a reason to refuse."""
    require_role(member, Role.MEMBER)
    # A launch is planned under the same lock, so none can come to depend on it meanwhile.
    team, name = lock_team(member), name_in_words(thing)
    if not isinstance(thing, Recipe) and not type(thing)._default_manager.filter(pk=thing.pk).exists():
        raise Http404
    found = dependents_of(team, thing)
    reasons = [Conflict(f"The {each.kind} {each.name}: {each.effect}") for each in found.dependents]
    if found.obstacle:
        raise Conflict(found.obstacle, also=[*reasons])
    if reasons and not force:
        first = found.dependents[0]
        sentence = f"The {first.kind} {first.name} depends on {name}, so it is kept. Force the deletion to go ahead."
        raise Conflict(sentence, "force", also=[*reasons])
    if isinstance(thing, Run):
        record(member, "run.delete", thing.id, name=name)
        _delete_run(thing)
    elif isinstance(thing, Recipe):
        record(member, "recipe.delete", name)
        _delete_recipe(member, thing)
    else:
        _delete_file(member, thing)


@transaction.atomic
def remove_recipe(member: Membership, recipe: Recipe) -> bool:
    """Removes all its versions. True if they were deleted: a recipe that has runs is only archived."""
    require_role(member, Role.MEMBER)
    team = lock_team(member)
    if used := bool(recipe.team) and runs_of_recipe(team, recipe).exists():
        versions_of(team, recipe.id).update(archived=True)
        record(member, "recipe.archive", name_in_words(recipe))
    else:
        delete(member, recipe)
    return not used


def _delete_run(run: Run) -> None:
    if managed := ManagedRun.objects.filter(run=run).first():
        # Without one of its runs, a sweep's table would misstate how the winner was chosen.
        if sweep := managed.sweep:
            sweep.parts.update(sweep=None)
            sweep.delete()
        managed.delete()
    # A run hands on to the next what it was handed itself, which must not name files that are gone.
    folder = f"runs/{run.id}/"
    for later in run.team.runs.filter(spec__resume__icontains=folder):
        later.spec["resume"] = [file for file in later.spec["resume"] if not file["key"].startswith(folder)]
        later.save(update_fields=["spec"])
    discard_run(run)


def _delete_recipe(member: Membership, recipe: Recipe) -> None:
    for upload in warm_start_files(member.team, recipe):
        _delete_file(member, upload)
    versions_of(member.team, recipe.id).delete()


def _delete_file(member: Membership, file: TaskSet | GraderFile | Package | Upload) -> None:
    record(member, _ACTIONS[type(file)], name_in_words(file), sha256=file.sha256)
    release_media(file.pk)
    file.delete()
    discard_file(file.key)
    transaction.on_commit(partial(remove_unused_media, member.team_id))
