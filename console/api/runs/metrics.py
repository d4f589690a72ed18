from typing import Any

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field, extend_schema_view
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import ListView
from console.api.fields import AnyNumberField
from console.api.runs.base import RunView
from console.api.runs.serializers import FlagSerializer, TallySerializer
from runs.models import MetricPoint, MetricSeries, StepTally
from runs.protocol.text import json_number
from runs.protocol.vocabulary import Phase
from runs.queries.health import health_of
from runs.queries.metrics import CHART_POINTS, thinned_series


class PointSerializer(serializers.Serializer):
    seq = serializers.IntegerField(help_text="Its place in the series, from 1.")
    step = serializers.IntegerField(allow_null=True)
    value = AnyNumberField()


class SeriesSerializer(serializers.Serializer):
    id = serializers.IntegerField()
    name = serializers.CharField()
    phase = serializers.SerializerMethodField()
    count = serializers.IntegerField()
    last_value = AnyNumberField(allow_null=True)
    points = serializers.SerializerMethodField(
        help_text=f"Above {CHART_POINTS:,} points: the first, the last, and the lowest and the highest of each stretch."
    )

    def get_phase(self, series: MetricSeries) -> str | None:
        return series.phase or None

    @extend_schema_field(PointSerializer(many=True))
    def get_points(self, series: MetricSeries) -> Any:
        points = self.context["points"][series.id]
        return [{"seq": seq, "step": step, "value": json_number(value)} for seq, step, value in points]


class StepSerializer(TallySerializer):
    phase = serializers.ChoiceField(list(Phase))
    step = serializers.IntegerField()


class HealthSerializer(serializers.Serializer):
    readings = serializers.DictField(child=AnyNumberField(), help_text="Means over the latest steps.")
    warnings = FlagSerializer(many=True)


@extend_schema_view(get=extend_schema(parameters=[OpenApiParameter("name", description="Only this metric.")]))
class Metrics(ListView, RunView):
    """One series for each name and phase."""

    queryset = MetricSeries.objects.none()
    serializer_class = SeriesSerializer

    def get_queryset(self) -> QuerySet[MetricSeries]:
        series = self.run.metric_series.order_by("name", "phase")
        name = self.request.query_params.get("name")
        return series.filter(name=name) if name else series

    def list(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        page = self.paginate_queryset(self.get_queryset()) or []
        rows = SeriesSerializer(page, many=True, context={"points": thinned_series([each.id for each in page])})
        return self.get_paginated_response(rows.data)


class Points(ListView, RunView):
    """Every point of one series."""

    queryset = MetricPoint.objects.none()
    serializer_class = PointSerializer
    ordering_is_unique = True

    def get_queryset(self) -> QuerySet[MetricPoint]:
        return get_object_or_404(self.run.metric_series, pk=self.kwargs["series_id"]).points.order_by("seq")


class Steps(ListView, RunView):
    """The attempts of each step, counted. The training phase's mean rewards are the reward curve."""

    queryset = StepTally.objects.none()
    serializer_class = StepSerializer

    def get_queryset(self) -> QuerySet[StepTally]:
        return self.run.step_tallies.order_by("phase", "step")


class Health(RunView):
    @extend_schema(responses=HealthSerializer)
    def get(self, request: Request, **path: Any) -> Response:
        """Whether training has anything to learn from."""
        return Response(HealthSerializer(health_of(self.run)).data)
