"""Where a cluster job's node 0 reports. It takes only that job's token, and is no part of the API for scripts."""

from typing import Any
from uuid import UUID

from django.http import FileResponse, Http404
from django.http.response import HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from console.api.external import MAX_BATCH_MIB
from console.api.requests import MAX_FILE_MIB, RawBody
from runs.queries.clusters import job_with_token
from teams.refusals import Refused
from workers.clusters.reports import OPERATIONS, Reports
from workers.node.console import Upload
from workers.storage import open_stored


@extend_schema(exclude=True)
class JobReports(APIView):
    authentication_classes = ()
    permission_classes = ()

    def post(self, request: Request, job_run_id: UUID, operation: str) -> HttpResponseBase:
        job = job_with_token(job_run_id, request.headers.get("Authorization", "").removeprefix("Bearer "))
        if job is None:
            raise AuthenticationFailed("This is not the token of that run's job, or the run has ended.")
        reports, query = Reports(job), request.query_params.dict()
        if operation == "file":
            return _file(reports.own_key(query.get("key", "")))
        if operation not in OPERATIONS:
            raise Http404
        return Response(reports.call(operation, _body(request, operation), **query))


def _body(request: Request, operation: str) -> Any:
    if operation == "store_output":
        body = RawBody(request, "An output", MAX_FILE_MIB)
        return Upload(body, body.size)
    return RawBody(request, "A report", MAX_BATCH_MIB).whole()


def _file(key: str) -> FileResponse:
    try:
        return FileResponse(open_stored(key))
    except FileNotFoundError:
        raise Refused("One of the run's files has been deleted from storage, so the job was not started.") from None
