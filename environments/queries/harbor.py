"""What a check of Harbor tasks has found."""

from uuid import UUID

from django.core.files.storage import default_storage
from django.http import Http404

from environments.harbor.report import REPORT_PATH, Report
from environments.harbor.stored import TASKS_PATH
from environments.harnesses.plan import HarnessPlan
from environments.models import TaskSet
from environments.queries.task_sets import task_sets_of
from runs.models import Run
from runs.protocol.vocabulary import Status
from runs.queries.access import get_run
from teams.models import Membership
from teams.refusals import Refused


def get_check(member: Membership, run_id: UUID) -> Run:
    run = get_run(member, run_id)
    if not run.checks_tasks:
        raise Http404
    return run


def report_of(check: Run) -> Report | None:
    """None unless the check has succeeded, and its report is still stored."""
    output = check.outputs.filter(path=REPORT_PATH).first()
    if check.status != Status.SUCCEEDED or check.ingested_at is None or output is None:
        return None
    try:
        with default_storage.open(output.key) as stored:
            return Report.model_validate_json(stored.read())
    except FileNotFoundError:
        return None


def task_set_of(check: Run) -> TaskSet | None:
    """The same tasks, imported again, lead to the set that they made before."""
    return task_sets_of(check.team).filter(sha256__in=check.outputs.filter(path=TASKS_PATH).values("sha256")).first()


def sandbox_problems(task_set: TaskSet | None, plan: HarnessPlan | None) -> list[Refused]:
    """In another sandbox a test may lack a program and write 0, which would look like a wrong answer."""
    if task_set is None or plan is None:
        return []
    checked = task_set.report
    for name in ("sandbox", "image"):
        if checked.get(name) not in (None, getattr(plan, name)):
            sentence = f"{task_set.name} was checked in {checked[name]}. Choose that, or import the tasks again."
            return [Refused(sentence, f"harnesses.{name}")]
    return []
