"""One metric of several runs, and saved views of charts."""

from typing import Any
from uuid import UUID

import msgspec
from django.db.models import QuerySet
from django.http import Http404
from django.urls import reverse
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import Field, StrictBool
from rest_framework import serializers
from rest_framework.renderers import JSONRenderer
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ApiView, ListView, idempotent
from console.api.monitoring import PointSerializer, point_rows
from runs.actions.chart_views import delete_view, save_view
from runs.models import MetricSeries
from runs.models.metric import ChartView
from runs.protocol.vocabulary import Phase
from runs.queries.access import bare_runs_of
from runs.queries.chart_views import MAX_RUNS, get_view, run_ids, views_of
from runs.queries.curves import OF_ATTEMPTS, attempt_lines
from runs.queries.metrics import CHART_POINTS, thinned_series
from teams.refusals import Refused
from teams.validation import Body, validated

# Phases are never merged, so a run that reports a metric in several gives the first of these.
_PREFERRED = list(dict.fromkeys([Phase.TRAINING.value, "", *(phase.value for phase in Phase)]))


class RunSeriesSerializer(serializers.Serializer):
    run = serializers.UUIDField()
    name = serializers.CharField()
    phase = serializers.ChoiceField(list(Phase), allow_null=True)
    count = serializers.IntegerField(help_text="How many points the run reported.")
    points = PointSerializer(
        many=True, help_text=f"Above {CHART_POINTS:,}: the first, the last, and each stretch's lowest and highest."
    )


class OverlaySerializer(serializers.Serializer):
    results = RunSeriesSerializer(many=True)


class _FastJson(JSONRenderer):
    """Writing tens of thousands of floats is most of this route's work."""

    def render(self, data: Any, *args: Any, **kwargs: Any) -> bytes:
        return msgspec.json.encode(data, enc_hook=str)


class Overlay(ApiView):
    renderer_classes = [_FastJson]

    @extend_schema(
        operation_id="metrics_overlay",
        parameters=[
            OpenApiParameter("run", UUID, many=True, required=True, description=f"Once for each, up to {MAX_RUNS}."),
            OpenApiParameter("name", required=True),
            OpenApiParameter("phase", enum=list(Phase), description="By default training, or else the run's first."),
        ],
        responses=OverlaySerializer,
    )
    def get(self, request: Request) -> Response:
        """One thinned series for each run, in the order given. A run that lacks the metric has no points."""
        query = request.query_params
        ids, name, phase = run_ids(query.getlist("run")), query.get("name"), query.get("phase")
        if not ids:
            raise Refused("Name at least one run.", "run")
        if not name:
            raise Refused("Name the metric.", "name")
        if phase and phase not in _PREFERRED:
            raise Refused(f"The phase must be one of {', '.join(Phase)}.", "phase")
        if len(runs := bare_runs_of(self.member).filter(pk__in=ids).only("kind")) < len(ids):
            raise Http404
        named = MetricSeries.objects.filter(run__in=ids, name=name, phase__in=[phase] if phase else _PREFERRED)
        series = {each.run_id: each for each in sorted(named, key=lambda each: -_PREFERRED.index(each.phase))}
        points = thinned_series([each.id for each in series.values()])
        rows: dict[UUID, dict[str, Any]] = {
            each: {"run": each, "name": name, "phase": phase or None, "count": 0, "points": []} for each in ids
        }
        for run_id, each in series.items():
            rows[run_id] |= {"phase": each.phase or None, "count": each.count, "points": point_rows(points[each.id])}
        for run in (run for run in runs if name in OF_ATTEMPTS and run.id not in series):
            lines = (each for each in attempt_lines(run, timed=False) if each.name == name)
            if line := next((each for each in lines if not phase or each.phase == phase), None):
                rows[run.id] |= {"phase": line.phase, "count": line.span, "points": point_rows(line.points)}
        return Response({"results": list(rows.values())})


class NewChartView(Body):
    name: str
    query: str = Field(description="The query string of the Charts page, such as run=ID&run=ID&smooth=0.9.")
    replace: StrictBool = Field(False, description="Replace the view of this name, which keeps its link.")


class ChartViewSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    name = serializers.CharField()
    query = serializers.CharField()
    link = serializers.SerializerMethodField()
    saved_at = serializers.DateTimeField()

    def get_link(self, view: ChartView) -> str:
        return self.context["request"].build_absolute_uri(reverse("chart-view", args=[view.id]))


class ChartViews(ListView):
    """The team's saved views of charts, by name."""

    queryset = ChartView.objects.none()
    serializer_class = ChartViewSerializer

    def get_queryset(self) -> QuerySet[ChartView]:
        return views_of(self.member)

    @extend_schema(request=NewChartView, responses={201: ChartViewSerializer})
    @idempotent
    def post(self, request: Request) -> Response:
        body = validated(NewChartView, self.body)
        view = save_view(self.member, body.name, body.query, replace=body.replace)
        return Response(self.get_serializer(view).data, 201)


class ChartViewDetail(ApiView):
    serializer_class = ChartViewSerializer

    def get(self, request: Request, view_id: UUID) -> Response:
        return Response(self.get_serializer(get_view(self.member, view_id)).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, view_id: UUID) -> Response:
        delete_view(self.member, view_id)
        return Response(status=204)
