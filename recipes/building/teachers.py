"""Pins a recipe's teachers, and refuses those that could not teach its model."""

from collections.abc import Iterator
from typing import Any, TypeVar

from recipes.definition import FOLDER_PREFIX, Distillation, Model, Recipe, Teaching
from recipes.hub import facts_of, pinned_model, vocabulary_of
from recipes.modalities import NO_MEDIA_IN_DISTILLATION
from recipes.queries.endpoints import pinned_endpoint
from runs.models import Worker
from runs.protocol.endpoints import endpoint_name
from teams.models import Team
from teams.refusals import Refused

Table = TypeVar("Table", bound=Teaching)


def offered_folders() -> list[str]:
    return sorted({folder for folders in Worker.objects.values_list("folders", flat=True) for folder in folders})


def folder_model(folder: str, field: str) -> Model:
    if folder not in (offered := offered_folders()):
        known = f"They offer: {', '.join(offered)}." if offered else "The operator sets HELDOUT_INPUT_FOLDERS."
        raise Refused(f"No worker offers a folder named {folder!r}. {known}", field)
    return Model(id=folder, folder=folder)


def pinned_teacher(team: Team, table: Table, field: str) -> Table:
    name = (table.teacher or "").strip()
    pins: dict[str, Any] = {"teacher": name or None, "served": None, "gated": False}
    if endpoint_name(name) is not None:
        if isinstance(table, Distillation):
            sentence = "Distillation needs the teacher's probability of every token, which an endpoint does not give."
            raise Refused(f"{sentence} Choose a local model, or have the endpoint teach a warm start.", field)
        pins["served"] = pinned_endpoint(team, name, field).model
    elif name.startswith(FOLDER_PREFIX):
        folder_model(name.removeprefix(FOLDER_PREFIX), field)
    elif name or table.teacher:
        hub_id, _, revision = name.partition("@")
        model = pinned_model(team, hub_id, revision or None, field)
        pins |= {"teacher": f"{model.id}@{model.revision}", "gated": model.gated}
    return table.model_copy(update=pins)


def pinned_distillation(team: Team, table: Distillation, student: Model) -> Distillation:
    """What cannot be read from here, as in a folder that only a worker has, is compared by the qualification."""
    table = pinned_teacher(team, table, field := "distillation.teacher")
    teacher = table.local_teacher
    assert teacher
    own, theirs = facts_of(student, team.id).shape, facts_of(teacher, team.id).shape
    if own and theirs and own.vocabulary != theirs.vocabulary:
        raise Refused(table.another_vocabulary(student, own.vocabulary, theirs.vocabulary), field)
    vocabularies = [vocabulary_of(model, team.id) for model in (student, teacher)]
    if all(vocabularies) and vocabularies[0] != vocabularies[1]:
        raise Refused(table.another_vocabulary(student), field)
    return table.model_copy(update={"parameters": theirs.parameters if theirs else None})


def teaching_problems(recipe: Recipe) -> Iterator[Refused]:
    if recipe.harnesses and "warm_start" in recipe.teachers:
        sentence = "A teacher cannot play tasks in a harness. Learn from their solutions, or from a run's attempts."
        yield Refused(sentence, "warm_start.source")
    teacher = recipe.warm_start and recipe.warm_start.local_teacher
    if recipe.media and teacher and (unable := facts_of(teacher, recipe.team).why_not_for(recipe.media)):
        yield Refused(unable, "warm_start.teacher")
    if recipe.distillation is None:
        return
    if recipe.media:
        yield Refused(NO_MEDIA_IN_DISTILLATION, "distillation.teacher")
    if not recipe.trainable:
        yield Refused("This recipe is for evaluation only, so it takes no teacher.", "distillation.teacher")
    if recipe.runtime.gpus > 1:
        yield Refused("Distillation runs on one GPU, which holds the teacher too.", "runtime.gpus")
    if recipe.trainer.kl_coefficient:
        yield Refused("Distillation has no KL term besides the teacher's. Set it to 0.", "trainer.kl_coefficient")
    if recipe.trainer.max_staleness:
        yield Refused("Distillation is on-policy, so rollouts cannot lag. Set it to 0.", "trainer.max_staleness")
