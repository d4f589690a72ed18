"""Imports of other tools' evaluation logs."""

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.requests import RawBody
from console.api.runs import RunSerializer, RunView
from recipes.actions.imported_results import MAX_JOB_MIB, import_logs
from runs.protocol.vocabulary import Phase


class EvalLogs(RunView):
    @extend_schema(
        request={"application/octet-stream": OpenApiTypes.BINARY},
        responses={200: RunSerializer, 201: RunSerializer},
        parameters=[
            OpenApiParameter("name", description="Of the run."),
            OpenApiParameter("filename", description="Of the body. Only its name says what an lm-eval file's task is."),
            OpenApiParameter("phase", enum=list(Phase), description="Of the logs in no folder named for a phase."),
            OpenApiParameter("score", many=True, description="The scorer, metric or filter that counts."),
            OpenApiParameter("model", description="The model's label, in place of the logs' own."),
        ],
    )
    def post(self, request: Request) -> Response:
        """Keep a log of Inspect, verifiers or lm-eval, or a zip or tar of logs, as a self-reported run.

        Where several scores could count, the answer is 400 with the `field` `score`, and lists them.
        """
        query = request.query_params
        options = {name: query[name] for name in ("name", "phase", "model") if query.get(name)}
        file = (None, query.get("filename", ""), RawBody(request, "An import", MAX_JOB_MIB))
        run, created = import_logs(self.member, [file], {**options, "score": query.getlist("score")})
        return self.show(run, 201 if created else 200)
