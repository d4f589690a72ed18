from typing import Annotated, Any

from django.db.models import QuerySet
from django.http import FileResponse
from django.urls import reverse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from pydantic import Field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ListView
from console.api.runs.base import RunView
from console.downloads import output_response
from recipes.requests import Body, Pattern
from runs.actions.unstored import LISTED, discard_unstored, request_storing
from runs.models import Output
from runs.queries.access import get_output
from runs.queries.outputs import left_out_of_import, missing_outputs, unfinished_outputs, unstored_of
from teams.validation import validated


class OutputSerializer(serializers.Serializer):
    path = serializers.CharField()
    size = serializers.IntegerField()
    sha256 = serializers.CharField()
    stored_at = serializers.DateTimeField()
    holds_secret = serializers.BooleanField(allow_null=True, help_text="If so, viewers and bundles do not get it.")
    url = serializers.SerializerMethodField()

    def get_url(self, output: Output) -> str:
        return self.context["request"].build_absolute_uri(reverse("api:output", args=[output.run_id, output.path]))


class UnstoredFileSerializer(serializers.Serializer):
    path = serializers.CharField()
    size = serializers.IntegerField()
    reason = serializers.CharField(allow_blank=True)


class UnstoredSerializer(serializers.Serializer):
    count = serializers.IntegerField()
    size = serializers.IntegerField()
    files = UnstoredFileSerializer(many=True, help_text=f"The {LISTED:,} largest.")
    kept_until = serializers.DateTimeField(allow_null=True)
    expired = serializers.BooleanField()
    storing = serializers.BooleanField()
    problem = serializers.CharField(allow_null=True, help_text="Why the last request left files behind.")
    worker_online = serializers.BooleanField()


class StoreRequest(Body):
    patterns: Annotated[list[Pattern], Field(max_length=100, description="By default, all the files.")] = []


class Outputs(ListView, RunView):
    """Beside the rows, `missing` lists the declared outputs that matched no file once the run had ended.

    `unstored` is as in `runs/ID/unstored/`, `unfinished` counts the outputs in `_unfinished/`, and `left_out` lists
    those that an imported run's bundle named but did not carry.
    """

    queryset = Output.objects.none()
    serializer_class = OutputSerializer

    def get_queryset(self) -> QuerySet[Output]:
        return self.run.outputs.order_by("path")

    def get_paginated_response(self, data: Any) -> Response:
        response = super().get_paginated_response(data)
        response.data["missing"] = missing_outputs(self.run)
        response.data["unstored"] = UnstoredSerializer(unstored_of(self.run)).data
        response.data["unfinished"] = unfinished_outputs(self.run)
        response.data["left_out"] = [entry.model_dump(exclude={"file"}) for entry in left_out_of_import(self.run)]
        return response


class Download(RunView):
    @extend_schema(responses={(200, "application/octet-stream"): OpenApiTypes.BINARY})
    def get(self, request: Request, path: str, **others: Any) -> FileResponse:
        return output_response(self.member, get_output(self.run, path))


class Unstored(RunView):
    @extend_schema(responses=UnstoredSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        """The files that the job made and that are not among its outputs. Its worker keeps them for a time."""
        return Response(UnstoredSerializer(unstored_of(self.run)).data)

    @extend_schema(request=StoreRequest, responses={202: UnstoredSerializer})
    def post(self, request: Request, **path: Any) -> Response:
        """Ask the worker to store them as outputs. `storing` is true until it has."""
        request_storing(self.member, self.run, validated(StoreRequest, self.body).patterns)
        return Response(UnstoredSerializer(unstored_of(self.run)).data, 202)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, **path: Any) -> Response:
        """Have the worker delete them now."""
        discard_unstored(self.member, self.run)
        return Response(status=204)
