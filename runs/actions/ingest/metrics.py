import math
import secrets

from runs.actions.ingest.rows import copy_rows, insert_rows, row_id, stored_rows
from runs.models import MetricPoint, MetricSeries, Run
from runs.protocol.events import Metric
from runs.protocol.parsing import fingerprint
from runs.protocol.text import json_number

_POINT = ("id", "series_id", "seq", "step", "value", "source")
_SERIES = "SELECT * FROM runs_metricseries WHERE run_id = %s AND name = ANY(%s)"
_TOTALS = "ON CONFLICT (id) DO UPDATE SET count = EXCLUDED.count, last_value = EXCLUDED.last_value"


def store_metrics(run: Run, events: list[Metric]) -> int:
    """Returns how many of the events were new. The caller holds the run's lock."""
    fresh = _fresh(run, events)
    if not fresh:
        return 0
    series = _series_of(run, list(fresh.values()))
    points = []
    for key, event in fresh.items():
        # The event's first point carries its id, and so stands for all. The others' ids lie beside it in the index.
        first, phase, step, source = int(key, 16), event.phase or "", event.step, event.source
        for place, (name, value) in enumerate(event.values.items()):
            owner = series[name, phase]
            owner.count += 1
            owner.last_value = value
            points.append((f"{first ^ place:032x}", owner.id, owner.count, step, value, source))
            if not math.isfinite(value):
                run.not_finite = run.not_finite or name
    copy_rows(MetricPoint, _POINT, points)
    insert_rows(MetricSeries, [_totals(each) for each in series.values()], _TOTALS)
    return len(fresh)


def _fresh(run: Run, events: list[Metric]) -> dict[str, Metric]:
    """The events that repeat no other, by id."""
    fresh: dict[str, Metric] = {}
    for event in events:
        fresh.setdefault(_event_id(run, event), event)
    for key in stored_rows(MetricPoint, fresh):
        del fresh[key]
    return fresh


def _event_id(run: Run, event: Metric) -> str:
    # With neither a step nor an id, an equal value may well be a new measurement.
    if event.step is None and event.event_id is None:
        return secrets.token_hex(16)
    return row_id(run.id, fingerprint(event).hex())


def _series_of(run: Run, events: list[Metric]) -> dict[tuple[str, str], MetricSeries]:
    """By name and phase. Those that the run does not have yet are made."""
    keys = dict.fromkeys((name, event.phase or "") for event in events for name in event.values)
    stored = MetricSeries.objects.raw(_SERIES, [run.id, [name for name, _ in keys]])
    series = {key: each for each in stored if (key := (each.name, each.phase)) in keys}
    new = [MetricSeries(run=run, name=name, phase=phase) for name, phase in keys if (name, phase) not in series]
    return series | {(each.name, each.phase): each for each in MetricSeries.objects.bulk_create(new)}


def _totals(series: MetricSeries) -> dict[str, object]:
    row = {field.column: getattr(series, field.attname) for field in MetricSeries._meta.fields}
    return row | {"last_value": json_number(row["last_value"])}
