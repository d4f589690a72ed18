import math
from uuid import uuid4

from runs.actions.ingest.rows import Row, insert_rows, row_id, update_rows
from runs.models import MetricPoint, MetricSeries, Run
from runs.protocol.events import Metric, fingerprint
from runs.protocol.text import json_number


class MetricWriter:
    """Stores one batch's metric events. The caller holds the run's lock."""

    def __init__(self, run: Run, events: list[Metric]) -> None:
        self._run = run
        names = {name for event in events for name in event.values}
        self._series = {(series.name, series.phase): series for series in run.metric_series.filter(name__in=names)}
        self._ids = {id(event): self._event_id(event) for event in events}
        stored = MetricPoint.objects.filter(id__in=self._ids.values()).values_list("id", flat=True)
        self._seen = {point.hex for point in stored}
        self._points: list[Row] = []
        self._totals: dict[int, Row] = {}

    def add(self, event: Metric) -> bool:
        """False for a duplicate."""
        key = self._ids[id(event)]
        if key in self._seen:
            return False
        self._seen.add(key)
        for name, value in event.values.items():
            # The event's first point carries its id, and so stands for all of them.
            self._add_point(key, self._series_of(name, event.phase or ""), value, event)
            key = uuid4().hex
        return True

    def save(self) -> None:
        insert_rows(MetricPoint, self._points)
        update_rows(MetricSeries, self._totals.values(), ["count", "last_value"])

    def _event_id(self, event: Metric) -> str:
        # With neither a step nor an id, an equal value may well be a new measurement.
        if event.step is None and event.event_id is None:
            return uuid4().hex
        return row_id(self._run.id, fingerprint(event).hex())

    def _series_of(self, name: str, phase: str) -> MetricSeries:
        if (name, phase) not in self._series:
            self._series[name, phase] = MetricSeries.objects.create(run=self._run, name=name, phase=phase)
        return self._series[name, phase]

    def _add_point(self, key: str, series: MetricSeries, value: float, event: Metric) -> None:
        series.count += 1
        self._totals[series.id] = {"id": series.id, "count": series.count, "last_value": json_number(value)}
        point = {"id": key, "series_id": series.id, "seq": series.count, "step": event.step, "source": event.source}
        self._points.append(point | {"value": json_number(value)})
        if not math.isfinite(value):
            self._run.not_finite = self._run.not_finite or series.name
