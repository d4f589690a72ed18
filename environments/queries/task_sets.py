"""The only ways from a request or a recipe to a task set."""

from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from environments.graders.spec import GraderSpec
from environments.models import TaskSet
from environments.task_sets.stored import TASKS_INPUT
from runs.protocol.spec import Input
from teams.models import Team


def task_sets_of(team: Team) -> QuerySet[TaskSet]:
    return TaskSet.objects.filter(team=team).order_by("-created_at")


def get_task_set(team: Team, task_set_id: UUID) -> TaskSet:
    return get_object_or_404(task_sets_of(team), pk=task_set_id)


def find_task_set(team: Team, reference: str) -> TaskSet | None:
    """By id, hash or name. Of several with one name, the newest."""
    sets = task_sets_of(team)
    try:
        by_id = sets.filter(pk=UUID(reference)).first()
    except ValueError:
        by_id = None
    return by_id or sets.filter(sha256=reference).first() or sets.filter(name=reference).first()


def source_of(task_set: TaskSet) -> dict[str, Any]:
    """The fields of a recipe's `environment`."""
    return {
        "adapter": task_set.adapter,
        "name": task_set.name,
        "label": f"Own tasks: {task_set.name}",
        "settings": {"sha256": task_set.sha256},
        "distinct_tasks": task_set.tasks,
        "held_out_tasks": task_set.splits.get("held_out") or None,
        "validation_tasks": task_set.splits.get("validation", 0),
        "qualification_tasks": task_set.splits.get("qualification", 0),
        "evaluation_only": task_set.evaluation_only,
    }


def input_of(task_set: TaskSet) -> Input:
    return Input(name=TASKS_INPUT, files=[task_set.as_stored_file()], origin=f"Task set {task_set.name}")


def suggested_grader(task_set: TaskSet) -> GraderSpec | None:
    """One that fits the look of the expected answers. None when the tasks have none."""
    suggestion = task_set.report.get("grader")
    return GraderSpec.model_validate(suggestion) if suggestion else None
