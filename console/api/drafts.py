"""Drafts: saved plans for a launch."""

from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, MoneyField, idempotent
from console.api.runs import IDEMPOTENCY_KEY, PreviewSerializer, RunSerializer, RunView
from console.downloads import draft_response
from recipes.actions.drafts import change_draft, create_draft, delete_draft, import_draft, launch_draft
from recipes.models import Draft
from recipes.queries.drafts import drafts_of, get_draft, launch_body, review
from recipes.requests import DraftChange, DraftChoices, DraftFile, Seen
from teams.models import Role

_READ_ONLY = ("id", "launch_body", "created_at", "updated_at")


class DraftSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    version = serializers.IntegerField(help_text="Send it with a change, to be told if another came first.")
    name = serializers.CharField(allow_null=True)
    environment = serializers.CharField(allow_null=True)
    recipe = serializers.CharField(allow_null=True)
    mode = serializers.CharField()
    model_label = serializers.CharField(allow_null=True)
    task_target = serializers.IntegerField(allow_null=True)
    spending_limit = MoneyField(allow_null=True)
    notes = serializers.CharField()
    launch_body = serializers.SerializerMethodField()
    created_at = serializers.DateTimeField()
    updated_at = serializers.DateTimeField()

    def get_launch_body(self, draft: Draft) -> dict[str, Any]:
        """For `POST runs/`. Without a recipe, add a `command`."""
        return launch_body(draft)


class DraftView(ApiView):
    write_role = Role.VIEWER

    @cached_property
    def draft(self) -> Draft:
        return get_draft(self.member, self.kwargs["draft_id"])


class Drafts(ListView, DraftView):
    queryset = Draft.objects.none()
    serializer_class = DraftSerializer

    def get_queryset(self) -> QuerySet[Draft]:
        return drafts_of(self.member)

    @extend_schema(request=DraftChoices, responses={201: DraftSerializer})
    @idempotent
    def post(self, request: Request) -> Response:
        """A draft is private to your account in this team. It allocates no compute and reserves no money."""
        return Response(DraftSerializer(create_draft(self.member, self.body)).data, 201)


class DraftDetail(DraftView):
    @extend_schema(responses=DraftSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(DraftSerializer(self.draft).data)

    @extend_schema(request=DraftChange, responses=DraftSerializer)
    def patch(self, request: Request, **path: Any) -> Response:
        """Change the fields that are sent. A draft that was read can be edited and sent back whole."""
        body = self.body
        if isinstance(body, dict):
            body = {name: value for name, value in body.items() if name not in _READ_ONLY}
        return Response(DraftSerializer(change_draft(self.member, self.draft, body)).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, **path: Any) -> Response:
        delete_draft(self.member, self.draft)
        return Response(status=204)


class Review(DraftView):
    @extend_schema(responses=PreviewSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        """The estimate and the blockers of the launch that the draft plans."""
        return Response(PreviewSerializer(review(self.member, self.draft)).data)


class Launch(DraftView, RunView):
    write_role = Role.MEMBER

    @extend_schema(request=Seen, responses={201: RunSerializer}, parameters=[IDEMPOTENCY_KEY])
    def post(self, request: Request, **path: Any) -> Response:
        """Launch a draft that is on a recipe."""
        return self.show(launch_draft(self.member, self.draft, self.body, self.idempotency_key), 201)


class Export(DraftView):
    @extend_schema(responses=DraftFile)
    def get(self, request: Request, **path: Any) -> HttpResponse:
        return draft_response(self.draft)


class Import(DraftView):
    @extend_schema(request=DraftFile, responses={201: DraftSerializer})
    @idempotent
    def post(self, request: Request) -> Response:
        """Make a new draft from an exported one."""
        return Response(DraftSerializer(import_draft(self.member, self.body)).data, 201)
