import io
from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from django.http import FileResponse
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView
from console.api.deletion.views import Deleting
from console.api.external.bodies import RawBody
from console.api.external.files import BYTES
from console.api.tasks.sets import FILE
from console.downloads import stored_response
from environments.actions.grader_files import store_grader_file
from environments.graders.uploads import MAX_GRADER_MIB
from environments.models import GraderFile
from environments.queries.grader_files import get_grader_file, grader_files_of


class GraderFileSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    sha256 = serializers.CharField(help_text="How a recipe's grader names it.")
    size = serializers.IntegerField()
    functions = serializers.ListField(child=serializers.CharField())
    created_by = serializers.CharField()
    created_at = serializers.DateTimeField()


class GraderFiles(ListView):
    """The team's Python graders, newest first."""

    queryset = GraderFile.objects.none()
    serializer_class = GraderFileSerializer
    filter_backends = ()

    def get_queryset(self) -> QuerySet[GraderFile]:
        return grader_files_of(self.member.team)

    @extend_schema(
        request=BYTES,
        responses={201: GraderFileSerializer},
        parameters=[OpenApiParameter("name", description="The file's name.")],
    )
    def post(self, request: Request) -> Response:
        """Store a Python file of reward functions, or a zip file with its helpers. It runs only in a sandbox."""
        content = io.BytesIO(RawBody(request, "A Python grader", MAX_GRADER_MIB).whole())
        stored = store_grader_file(self.member, request.query_params.get("name", ""), content)
        return Response(GraderFileSerializer(stored).data, 201)


class GraderFileView(ApiView):
    @cached_property
    def file(self) -> GraderFile:
        return get_grader_file(self.member.team, self.kwargs["grader_id"])


class GraderFileDetail(Deleting, GraderFileView):
    @extend_schema(responses=GraderFileSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(GraderFileSerializer(self.file).data)


class GraderSource(GraderFileView):
    @extend_schema(responses=FILE)
    def get(self, request: Request, **path: Any) -> FileResponse:
        return stored_response(self.file)
