from typing import Any

from django.db.models import QuerySet
from django.http.response import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import BaseModel
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from console import exports
from console.api.external.bodies import RawBody
from console.api.runs.base import RunView
from console.api.runs.launch import IDEMPOTENCY_KEY
from console.api.runs.serializers import RunSerializer
from console.filters.attempts import AttemptFilter
from recipes.actions.evidence import seal_if_due
from recipes.actions.reproduce import reproduce
from recipes.regrade import regrader
from recipes.requests import Limits
from runs.actions.evidence.importing import MAX_BUNDLE_MIB, import_bundle
from runs.actions.evidence.sharing import revoke_report, share_report
from runs.models import Attempt


class SharedLink(BaseModel):
    url: str | None


class Export(RunView):
    @extend_schema(
        responses={(200, exports.ZIP): OpenApiTypes.BINARY},
        parameters=[OpenApiParameter("outputs", bool, description="With false, outputs are listed by hash only.")],
    )
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The signed evidence bundle of a run that has ended, well or not."""
        return exports.bundle_response(self.run, request.query_params.get("outputs"))


class Report(RunView):
    @extend_schema(responses={(200, "text/html"): OpenApiTypes.STR})
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The self-contained report, as of the latest evidence check."""
        return exports.report_response(self.run)


class Share(RunView):
    @extend_schema(responses=SharedLink)
    def get(self, request: Request, **path: Any) -> Response:
        """The report's read-only link. It is null while there is none, and for a viewer."""
        return Response({"url": exports.share_url(request, self.member, self.run)})

    @extend_schema(request=None, responses=SharedLink)
    def post(self, request: Request, **path: Any) -> Response:
        """Make a link that shows the report to anyone who has it, or return the one that exists."""
        share_report(self.member, seal_if_due(self.run))
        return self.get(request)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, **path: Any) -> Response:
        """Revoke the link for good. Sharing again makes another."""
        revoke_report(self.member, self.run)
        return Response(status=204)


class AttemptsFile(RunView):
    queryset = Attempt.objects.none()
    filterset_class = AttemptFilter

    def attempts(self) -> QuerySet[Attempt]:
        return self.filter_queryset(self.run.attempts.all())


class AttemptsCsv(AttemptsFile):
    @extend_schema(responses={(200, exports.CSV): OpenApiTypes.STR}, filters=True)
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
        return exports.csv_response(self.run, self.attempts())


class AttemptsJsonLines(AttemptsFile):
    @extend_schema(responses={(200, exports.JSON_LINES): OpenApiTypes.STR}, filters=True)
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """One attempt a line, as in a bundle's results."""
        return exports.json_lines_response(self.run, self.attempts())


class Imports(RunView):
    @extend_schema(request={exports.ZIP: OpenApiTypes.BINARY}, responses={200: RunSerializer, 201: RunSerializer})
    def post(self, request: Request) -> Response:
        """Verify a bundle of up to 64 GiB and keep it as a read-only run. The same bundle again gives the same run."""
        run, created = import_bundle(self.member, RawBody(request, "A bundle", MAX_BUNDLE_MIB), regrader)
        return self.show(run, 201 if created else 200)


class Reproduce(RunView):
    @extend_schema(request=Limits, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, **path: Any) -> Response:
        """Launch the run's recipe and settings again."""
        return self.show(reproduce(self.member, self.run, self.body, self.idempotency_key), 201)


class PublicKey(APIView):
    authentication_classes = ()
    permission_classes = ()

    @extend_schema(responses={(200, exports.PEM): OpenApiTypes.STR})
    def get(self, request: Request) -> HttpResponseBase:
        """The key that signs this console's bundles. It needs no token."""
        return exports.public_key_response()
