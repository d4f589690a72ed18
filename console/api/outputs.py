"""A run's output files, and the model and dataset among them."""

from typing import Annotated, Any
from uuid import UUID

from django.db.models import QuerySet
from django.http import FileResponse
from django.http.response import HttpResponseBase
from django.urls import reverse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import BaseModel, Field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console import downloads
from console.api.base import BINARY_RESPONSE, ListView
from console.api.runs import IDEMPOTENCY_KEY, RunSerializer, RunView
from recipes.actions.conclude import checked, seal_if_due
from recipes.actions.launch import merge
from recipes.queries.trained import StoredCheckpoint, checkpoints_of, get_trained, merges_of, trained_by
from recipes.requests import Body, Limits, Pattern
from recipes.usage import HubRepository, Snippets, hub_repository, snippets_of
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
    @extend_schema(responses=BINARY_RESPONSE)
    def get(self, request: Request, path: str, **others: Any) -> FileResponse:
        return downloads.output_response(self.member, get_output(self.run, path))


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


class TrainedAdapter(BaseModel):
    path: str
    sha256: str
    base: str
    revision: str | None
    snippets: Snippets
    # The runs that export its merged weights, newest first.
    merges: list[UUID]


class RunModel(BaseModel):
    """`adapter` is null unless a recipe's training finished. After full fine-tuning, it is the whole model."""

    adapter: TrainedAdapter | None
    checkpoints: list[StoredCheckpoint]


class Model(RunView):
    @extend_schema(responses=RunModel)
    def get(self, request: Request, **path: Any) -> Response:
        """The adapter that the run trained, with code that loads it, and every checkpoint among its outputs."""
        adapter = None
        if trained := trained_by(seal_if_due(self.run)):
            adapter = TrainedAdapter(
                path=trained.folder,
                sha256=trained.sha256,
                base=trained.recipe.model.id,
                revision=trained.recipe.model.revision,
                snippets=snippets_of(trained),
                merges=[run.id for run in merges_of(self.run)],
            )
        return Response(RunModel(adapter=adapter, checkpoints=checkpoints_of(self.run)).model_dump(mode="json"))


class ModelDownload(RunView):
    @extend_schema(
        responses={(200, downloads.ZIP): OpenApiTypes.BINARY},
        parameters=[OpenApiParameter("path", description="A checkpoint's folder. By default, the run's model.")],
    )
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """One checkpoint as a zip. The adapter that a recipe trained comes with its card."""
        return downloads.checkpoint_response(self.member, self.run, request.query_params.get("path"))


class Card(RunView):
    @extend_schema(responses={(200, downloads.MARKDOWN): OpenApiTypes.STR})
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """A model card with the comparison and the provenance, as of an evidence check that has just been made."""
        return downloads.card_response(self.run)


class Hub(RunView):
    @extend_schema(
        responses=HubRepository, parameters=[OpenApiParameter("repo", required=True, description="OWNER/NAME")]
    )
    def get(self, request: Request, **path: Any) -> Response:
        """What `heldout push` uploads, once it has been searched for the team's secrets. Not for viewers."""
        trained, repo = get_trained(checked(self.run)), request.query_params.get("repo", "")
        return Response(hub_repository(self.member, trained, repo).model_dump())


class Merge(RunView):
    @extend_schema(request=Limits, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, **path: Any) -> Response:
        """Start a run that merges the adapter into its base model. Its outputs are the whole model, in `merged/`."""
        return self.show(merge(self.member, checked(self.run), self.body, self.idempotency_key), 201)


class Dataset(RunView):
    @extend_schema(responses={(200, downloads.JSON_LINES): OpenApiTypes.STR})
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The passed training attempts, one conversation a line, for supervised training. No scored task is in it."""
        return downloads.dataset_response(self.run)
