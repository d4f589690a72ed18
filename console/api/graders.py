"""Uploaded Python graders, and checks of a grader on sample replies."""

import io
from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from django.http.response import HttpResponseBase
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import BINARY_BODY, BINARY_RESPONSE, ApiView, ListView, MoneyField
from console.api.deletion import DeleteView
from console.api.requests import RawBody
from console.downloads import stored_response
from environments.actions import store_grader_file
from environments.check.replies import tally
from environments.graders.uploads import MAX_GRADER_MIB
from environments.models import GraderFile
from environments.queries import get_grader_file, grader_files_of
from recipes.actions.grader_checks import CheckRequest, check_grader, get_grader_check
from recipes.models import GraderCheck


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

    def get_queryset(self) -> QuerySet[GraderFile]:
        return grader_files_of(self.member.team)

    @extend_schema(
        request=BINARY_BODY,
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


class GraderFileDetail(DeleteView, GraderFileView):
    @extend_schema(responses=GraderFileSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(GraderFileSerializer(self.file).data)


class GraderSource(GraderFileView):
    @extend_schema(responses=BINARY_RESPONSE)
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        return stored_response(self.file)


class GradedReplySerializer(serializers.Serializer):
    outcome = serializers.CharField()
    answer = serializers.CharField(allow_null=True, allow_blank=True)
    reason = serializers.CharField()
    reward = serializers.FloatField(allow_null=True)
    known = serializers.CharField(allow_null=True, help_text="The outcome that was sent with the reply.")


class GraderCheckSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    status = serializers.CharField(help_text="`working`: ask again shortly. `done` has results, `failed` a problem.")
    problem = serializers.CharField(allow_null=True)
    cost = MoneyField(help_text="Of its judges' tokens, once it has ended.")
    counts = serializers.SerializerMethodField()
    results = GradedReplySerializer(many=True, allow_null=True, help_text="In the order of the replies.")

    @extend_schema_field(serializers.DictField(child=serializers.IntegerField(), allow_null=True))
    def get_counts(self, check: GraderCheck) -> dict[str, int] | None:
        return check.results and tally(check.results)


class GraderChecks(ApiView):
    @extend_schema(request=CheckRequest, responses={201: GraderCheckSerializer})
    def post(self, request: Request) -> Response:
        """Try a grader on many replies. This takes the place of your last check."""
        return Response(GraderCheckSerializer(check_grader(self.member, self.body)).data, 201)


class GraderCheckDetail(ApiView):
    @extend_schema(responses=GraderCheckSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(GraderCheckSerializer(get_grader_check(self.member, path["check_id"])).data)
