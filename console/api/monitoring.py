"""A run's metrics, steps, health and log."""

import math
from typing import Any

from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field, extend_schema_view
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from console.api.base import AnyNumberField, ListView
from console.api.problems import problem
from console.api.requests import whole_number
from console.api.runs import FlagSerializer, RunView, TallySerializer
from console.downloads import byte_range, log_response
from runs.models import MetricPoint, MetricSeries, StepTally
from runs.protocol.text import json_number
from runs.protocol.vocabulary import Phase
from runs.queries.health import health_of
from runs.queries.logs import search_log
from runs.queries.metrics import CHART_POINTS, thinned_series
from runs.queries.metrics import Points as ThinnedPoints
from teams.refusals import Refused


class PointSerializer(serializers.Serializer):
    seq = serializers.IntegerField(help_text="Its place in the series, from 1.")
    step = serializers.IntegerField(allow_null=True)
    value = AnyNumberField()
    wall_time = serializers.FloatField(allow_null=True, help_text="In seconds since 1970.")


def point_rows(points: ThinnedPoints) -> list[dict[str, Any]]:
    """As `PointSerializer` would give them, many times faster."""
    return [
        {
            "seq": seq,
            "step": None if step < 0 else step,
            "value": json_number(value),
            "wall_time": None if math.isnan(time) else time,
        }
        for seq, step, value, time, *_ in points.tolist()
    ]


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
        return point_rows(self.context["points"][series.id])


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


class HitSerializer(serializers.Serializer):
    offset = serializers.IntegerField()
    text = serializers.CharField()


class LogSearchSerializer(serializers.Serializer):
    hits = HitSerializer(many=True)
    next_offset = serializers.IntegerField(source="next", allow_null=True, help_text="Null at the end of the log.")


class Logs(RunView):
    @extend_schema(
        parameters=[
            OpenApiParameter("offset", int, description="The byte to start from: the last answer's X-Log-Size."),
            OpenApiParameter("Range", location=OpenApiParameter.HEADER, description="One range of bytes."),
        ],
        responses={(200, "text/plain"): str, (206, "text/plain"): str},
    )
    def get(self, request: Request, **path: Any) -> HttpResponseBase:
        """The log as the job wrote it. To follow, ask again from X-Log-Size until X-Log-Complete is true."""
        size = self.run.log_size
        asked = byte_range(request.headers.get("Range", ""), size)
        if asked is None:
            return self._part(min(whole_number(request, "offset", 0), size), size)
        start, end = asked
        if start >= end:
            return problem(
                416, [Refused(f"The log holds {size} bytes.", "Range")], {"Content-Range": f"bytes */{size}"}
            )
        response = self._part(start, end, status=206)
        response["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        return response

    def _part(self, start: int, end: int, status: int = 200) -> StreamingHttpResponse:
        response = log_response(self.run, start, end)
        response.status_code = status
        response["Accept-Ranges"] = "bytes"
        response["X-Log-Complete"] = "true" if self.run.ingested_at else "false"
        response["X-Log-Size"] = self.run.log_size
        return response


class Search(RunView):
    @extend_schema(
        parameters=[OpenApiParameter("q", required=True), OpenApiParameter("offset", int)],
        responses=LogSearchSerializer,
    )
    def get(self, request: Request, **path: Any) -> Response:
        """The lines of the log that hold `q`, from the byte `offset` on."""
        found = search_log(self.run, request.query_params.get("q", ""), whole_number(request, "offset", 0))
        return Response(LogSearchSerializer(found).data)
