"""Imports of Harbor tasks and jobs."""

from uuid import UUID

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import BaseModel, Field
from rest_framework.request import Request
from rest_framework.response import Response

from console import downloads
from console.api.base import ApiView
from console.api.requests import RawBody
from console.api.runs import IDEMPOTENCY_KEY, RunSerializer, RunView
from environments.harbor.task import Checked
from environments.queries import get_check, report_of, task_set_of
from recipes.actions.conclude import seal_if_due
from recipes.actions.harbor import TasksImport, import_tasks
from recipes.actions.imported_results import MAX_JOB_MIB, import_job
from runs.models import Run
from runs.protocol.vocabulary import Phase


class TasksCheck(BaseModel):
    run: UUID = Field(description="The run that checks the tasks. It has a log, and can be stopped.")
    status: str
    reason: str | None
    task_set: UUID | None = Field(description="Null until the check has succeeded, and if no task can be used.")
    used: int | None
    tasks: list[Checked] | None


def _show(check: Run, status: int = 200) -> Response:
    report, task_set = report_of(seal_if_due(check)), task_set_of(check)
    found = TasksCheck(
        run=check.id,
        status=check.status,
        reason=check.reason,
        task_set=task_set.id if task_set else None,
        used=len(report.used) if report else None,
        tasks=report.tasks if report else None,
    )
    return Response(found.model_dump(mode="json"), status)


class Tasks(ApiView):
    @extend_schema(request=TasksImport, responses={201: TasksCheck}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request) -> Response:
        """Check Harbor task folders on a worker, from an upload or a git URL. The sound ones become a task set."""
        return _show(import_tasks(self.member, self.body, self.idempotency_key), 201)


class Check(ApiView):
    @extend_schema(responses=TasksCheck)
    def get(self, request: Request, run_id: UUID) -> Response:
        """Each task with its split, or with the reason why it is left out."""
        return _show(get_check(self.member, run_id))


class Jobs(RunView):
    @extend_schema(
        request={downloads.ZIP: OpenApiTypes.BINARY},
        responses={200: RunSerializer, 201: RunSerializer},
        parameters=[
            OpenApiParameter("name"),
            OpenApiParameter("phase", enum=list(Phase), description="Of the trials in no folder named for a phase."),
        ],
    )
    def post(self, request: Request) -> Response:
        """Keep a zip or tar of a Harbor job folder, of up to 8 GiB, as a self-reported run."""
        options = {name: value for name in ("name", "phase") if (value := request.query_params.get(name))}
        run, created = import_job(self.member, RawBody(request, "A job", MAX_JOB_MIB), options)
        return self.show(run, 201 if created else 200)
