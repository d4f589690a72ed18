from typing import Any
from uuid import UUID

from django.http.response import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import BaseModel
from rest_framework.request import Request
from rest_framework.response import Response

from console import exports
from console.api.runs.base import RunView
from console.api.runs.launch import IDEMPOTENCY_KEY
from console.api.runs.serializers import RunSerializer
from recipes.actions.evidence import checked, seal_if_due
from recipes.actions.merge import merge
from recipes.queries.checkpoints import StoredCheckpoint, checkpoints_of
from recipes.queries.trained import merges_of, trained_by
from recipes.requests import Limits
from recipes.usage.snippets import Snippets, snippets_of


class TrainedAdapter(BaseModel):
    path: str
    sha256: str
    base: str
    revision: str | None
    snippets: Snippets
    # The runs that export its merged weights, newest first.
    merges: list[UUID]


class RunModel(BaseModel):
    """`adapter` is null unless a recipe's training finished."""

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


class Download(RunView):
    @extend_schema(
        responses={(200, exports.ZIP): OpenApiTypes.BINARY},
        parameters=[OpenApiParameter("path", description="A checkpoint's folder. By default, the run's model.")],
    )
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """One checkpoint as a zip. The adapter that a recipe trained comes with its card."""
        return exports.checkpoint_response(self.member, self.run, request.query_params.get("path"))


class Card(RunView):
    @extend_schema(responses={(200, exports.MARKDOWN): OpenApiTypes.STR})
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """A model card with the comparison and the provenance, as of an evidence check that has just been made."""
        return exports.card_response(self.run)


class Merge(RunView):
    @extend_schema(request=Limits, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, **path: Any) -> Response:
        """Start a run that merges the adapter into its base model. Its outputs are the whole model, in `merged/`."""
        return self.show(merge(self.member, checked(self.run), self.body, self.idempotency_key), 201)


class Dataset(RunView):
    @extend_schema(responses={(200, exports.JSON_LINES): OpenApiTypes.STR})
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The passed training attempts, one conversation a line, for supervised training. No scored task is in it."""
        return exports.dataset_response(self.run)
