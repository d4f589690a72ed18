from datetime import UTC, datetime, timedelta
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ListView
from console.api.external.bodies import MAX_FILE_MIB, RawBody
from console.api.runs.base import RunView
from console.api.runs.outputs import OutputSerializer
from runs.actions.external.reports import take_output, withdraw_output
from runs.actions.outputs import Origin
from runs.actions.uploads import store_upload
from runs.models import Upload

BYTES = {"application/octet-stream": OpenApiTypes.BINARY}
PATH = OpenApiParameter("path", required=True, description="Relative to the job's folder.")


class UploadSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField(source="path")
    size = serializers.IntegerField()
    sha256 = serializers.CharField()
    created_at = serializers.DateTimeField()


class FileFactsSerializer(serializers.Serializer):
    """They help to tell a whole checkpoint from one that the job did not finish."""

    written_at = serializers.DateTimeField(required=False, help_text="The file's time of change. By default, now.")
    writing = serializers.BooleanField(required=False, help_text="The job has the file open for writing.")

    def validate_written_at(self, moment: datetime) -> datetime:
        """A file can have any time at all, and that is no reason to refuse it."""
        return min(max(moment, datetime.fromtimestamp(0, UTC)), timezone.now() + timedelta(days=1))


class Uploads(ListView):
    """The team's uploads, newest first."""

    queryset = Upload.objects.none()
    serializer_class = UploadSerializer

    def get_queryset(self) -> QuerySet[Upload]:
        return self.member.team.uploads.order_by("-created_at")

    @extend_schema(
        request=BYTES,
        responses={201: UploadSerializer},
        parameters=[OpenApiParameter("name", required=True, description="The file's name, as a job sees it.")],
    )
    def post(self, request: Request) -> Response:
        """Store a code archive or an input of up to 64 GiB, for a launch to name."""
        body = RawBody(request, "An upload", MAX_FILE_MIB)
        upload = store_upload(self.member, request.query_params.get("name", ""), body, body.size)
        return Response(UploadSerializer(upload).data, 201)


class OutputFile(RunView):
    @extend_schema(request=BYTES, responses=OutputSerializer, parameters=[PATH, FileFactsSerializer])
    def put(self, request: Request, **path: Any) -> Response:
        """Store or replace an external run's output, of up to 64 GiB."""
        run, body = self.run, RawBody(request, "An output", MAX_FILE_MIB)
        facts = FileFactsSerializer(data=request.query_params.dict())
        facts.is_valid(raise_exception=True)
        origin = Origin(body.size, secrets=[self.token], **facts.validated_data)
        output = take_output(self.member, run, request.query_params.get("path", ""), body, origin)
        return Response(OutputSerializer(output, context={"request": request}).data)

    @extend_schema(responses={204: None}, parameters=[PATH])
    def delete(self, request: Request, **path: Any) -> Response:
        """Remove an output of an external run that has not finished, such as an old checkpoint."""
        withdraw_output(self.member, self.run, request.query_params.get("path", ""))
        return Response(status=204)
