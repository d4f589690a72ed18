"""The catalog of environments, and trying one by hand."""

from typing import Any

from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, idempotent
from console.filters import CATALOG_FACETS, CatalogFilter, facet_labels
from recipes.actions.drafts import set_saved
from recipes.actions.plays import close_play, make_move, open_play
from recipes.queries.catalog import CatalogStatus, Listing, checks_of, get_listing, listings
from recipes.queries.plays import answered, get_play
from recipes.requests import Move, PlayRequest
from teams.models import Role
from teams.refusals import Refused

FILTERS = [
    OpenApiParameter("q", description="Words that must all occur in the name, summary or labels."),
    OpenApiParameter("saved", bool, description="True keeps only those that you have saved."),
    *(OpenApiParameter(facet, many=True, explode=True, enum=list(facet_labels()[facet])) for facet in CATALOG_FACETS),
]


class ExampleSerializer(serializers.Serializer):
    kind = serializers.CharField(help_text="`generated` by the real library, or an `illustration`.")
    prompt = serializers.CharField()
    answer = serializers.CharField(allow_null=True)
    generated_by = serializers.CharField(source="source", allow_null=True)


class LinkSerializer(serializers.Serializer):
    title = serializers.CharField(source="label")
    url = serializers.URLField()


class FindingSerializer(serializers.Serializer):
    key = serializers.CharField()
    name = serializers.CharField()
    result = serializers.CharField(help_text="passed, warning, failed or skipped.")
    detail = serializers.CharField()


class EnvironmentCheckSerializer(serializers.Serializer):
    recipe = serializers.CharField(allow_null=True, help_text="Whose qualification made it. Null: default settings.")
    findings = FindingSerializer(many=True)


class EnvironmentSerializer(serializers.Serializer):
    id = serializers.CharField(source="entry.id")
    name = serializers.CharField(source="entry.name")
    project = serializers.CharField(source="entry.project.id")
    project_name = serializers.CharField(source="entry.project.name")
    status = serializers.CharField(help_text=f"Derived on each request: {', '.join(CatalogStatus)}.")
    missing = serializers.ListField(child=serializers.CharField(), help_text="What this console lacks to run it.")
    recipes = serializers.SerializerMethodField()
    evaluation_only = serializers.BooleanField(source="entry.evaluation_only")
    unsound = serializers.CharField(allow_null=True, help_text="Why the environment check keeps it out.")
    checks = serializers.SerializerMethodField()
    saved = serializers.BooleanField()
    task = serializers.CharField(source="entry.task")
    category = serializers.CharField(source="entry.category")
    goals = serializers.ListField(source="entry.goals", child=serializers.CharField())
    summary = serializers.CharField(source="entry.summary")
    grading = serializers.CharField(source="entry.grading")
    example = ExampleSerializer(source="entry.example")
    licence = serializers.CharField(source="entry.licence")
    access = serializers.CharField(source="entry.access")
    traps = serializers.ListField(source="entry.all_traps", child=serializers.CharField())
    links = LinkSerializer(source="entry.all_links", many=True)
    checked_against = serializers.CharField(source="entry.project.checked")

    @extend_schema_field(serializers.ListField(child=serializers.CharField(), help_text="Available or not."))
    def get_recipes(self, row: Listing) -> list[str]:
        return [recipe.id for recipe, _ in row.recipes]

    @extend_schema_field(EnvironmentCheckSerializer(many=True))
    def get_checks(self, row: Listing) -> Any:
        return EnvironmentCheckSerializer(checks_of(row), many=True).data


class EnvironmentListSerializer(serializers.Serializer):
    results = EnvironmentSerializer(many=True)
    next = serializers.CharField(allow_null=True)
    counts = serializers.DictField(
        child=serializers.DictField(child=serializers.IntegerField()),
        help_text="For each filter and value, the results with that value and the other filters as they are.",
    )


class Environments(ApiView):
    @extend_schema(operation_id="environments_list", parameters=FILTERS, responses=EnvironmentListSerializer)
    def get(self, request: Request) -> Response:
        """The catalog, in one page. Repeat a filter to allow several of its values."""
        search = CatalogFilter(request.query_params, listings(self.member))
        for facet in CATALOG_FACETS:
            if unknown := search.unknown(facet):
                raise Refused(f"There is no {facet} {unknown[0]!r}. Use {', '.join(facet_labels()[facet])}.", facet)
        counts = {facet: {choice.value: choice.count for choice in search.choices(facet)} for facet in CATALOG_FACETS}
        return Response(EnvironmentListSerializer({"results": search.results(), "next": None, "counts": counts}).data)


class EnvironmentDetail(ApiView):
    @extend_schema(responses=EnvironmentSerializer)
    def get(self, request: Request, entry_id: str) -> Response:
        return Response(EnvironmentSerializer(get_listing(self.member, entry_id)).data)


class Saved(ApiView):
    write_role = Role.VIEWER

    @extend_schema(request=None, responses={204: None})
    def put(self, request: Request, **path: Any) -> Response:
        """Save the environment, for your account in this team."""
        return self._set(True)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, **path: Any) -> Response:
        return self._set(False)

    def _set(self, saved: bool) -> Response:
        set_saved(self.member, get_listing(self.member, self.kwargs["entry_id"]).entry, saved)
        return Response(status=204)


class JudgementSerializer(serializers.Serializer):
    outcome = serializers.CharField()
    reward = serializers.FloatField(allow_null=True)
    answer = serializers.CharField(allow_null=True)
    expected = serializers.CharField(allow_null=True)
    reason = serializers.CharField(allow_blank=True)


class PlaySerializer(serializers.Serializer):
    id = serializers.UUIDField()
    environment = serializers.CharField(allow_null=True)
    recipe = serializers.CharField(allow_null=True)
    status = serializers.CharField(help_text="`working`: ask again shortly. `ready` for a move. `closed` for good.")
    reason = serializers.CharField(allow_null=True, help_text="Why it is closed.")
    task_number = serializers.IntegerField()
    messages = serializers.ListField(child=serializers.DictField())
    tools = serializers.ListField(child=serializers.DictField())
    note = serializers.CharField(allow_null=True, help_text="Why the last move could not be made.")
    judgement = JudgementSerializer(allow_null=True, help_text="Null until the episode ends.")


class Plays(ApiView):
    @extend_schema(request=PlayRequest, responses={201: PlaySerializer})
    @idempotent
    def post(self, request: Request) -> Response:
        """Try an environment's tasks yourself. This takes the place of your last play."""
        return Response(PlaySerializer(open_play(self.member, self.body)).data, 201)


class PlayDetail(ApiView):
    @extend_schema(responses=PlaySerializer)
    def get(self, request: Request, **path: Any) -> Response:
        return Response(PlaySerializer(get_play(self.member, path["play_id"])).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, **path: Any) -> Response:
        close_play(self.member, get_play(self.member, path["play_id"]))
        return Response(status=204)


class Moves(ApiView):
    @extend_schema(request=Move, responses=PlaySerializer)
    @idempotent
    def post(self, request: Request, **path: Any) -> Response:
        """Make a move. This waits a moment for the environment's answer."""
        play = make_move(self.member, get_play(self.member, path["play_id"]), self.body)
        return Response(PlaySerializer(answered(play)).data)
