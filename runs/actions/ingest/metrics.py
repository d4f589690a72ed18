import math
import secrets
from collections.abc import Collection

from runs.actions.ingest.outlines import renew_outlines
from runs.actions.ingest.rows import Row, copy_rows, insert_rows, row_key, select_rows, stored_rows
from runs.models import MetricPoint, MetricSeries, Run
from runs.protocol.events import Metric
from runs.protocol.fingerprints import json_fingerprint
from runs.protocol.text import json_number

_POINT = ("id", "series_id", "seq", "step", "value", "source")
_TOTALS = "ON CONFLICT (id) DO UPDATE SET count = EXCLUDED.count, last_value = EXCLUDED.last_value"


def store_metrics(run: Run, events: list[Metric]) -> int:
    """Returns how many of the events were new. The caller holds the run's lock."""
    fresh = _fresh(run, events)
    if not fresh:
        return 0
    series = _series_of(run, list(fresh.values()))
    earlier = {each["id"]: each["count"] for each in series.values()}
    points = []
    for key, event in fresh.items():
        # The event's first point carries its id, and so stands for all. The others' ids lie beside it in the index.
        first, phase, step, source = int.from_bytes(key), event.phase or "", event.step, event.source
        for place, (name, value) in enumerate(event.values.items()):
            owner = series[name, phase]
            owner["count"] = seq = owner["count"] + 1
            owner["last_value"] = value
            points.append(((first ^ place).to_bytes(16), owner["id"], seq, step, value + 0.0, source))
            if not math.isfinite(value):
                run.not_finite = run.not_finite or name
    copy_rows(MetricPoint, _POINT, points)
    totals = [each | {"last_value": json_number(each["last_value"])} for each in series.values()]
    insert_rows(MetricSeries, totals, _TOTALS)
    renew_outlines(totals, earlier)
    return len(fresh)


def _fresh(run: Run, events: list[Metric]) -> dict[bytes, Metric]:
    """The events that repeat no other, by id."""
    fresh: dict[bytes, Metric] = {}
    for event in events:
        fresh.setdefault(_event_id(run, event), event)
    for key in stored_rows(MetricPoint, fresh):
        del fresh[key]
    return fresh


def _event_id(run: Run, event: Metric) -> bytes:
    # With neither a step nor an id, an equal value may well be a new measurement.
    if event.step is None and event.event_id is None:
        return secrets.token_bytes(16)
    return row_key(run.id, json_fingerprint(event).hex())


def _series_of(run: Run, events: list[Metric]) -> dict[tuple[str, str], Row]:
    """By name and phase. Those that the run does not have yet are made."""
    shapes = dict.fromkeys((event.phase or "", *event.values) for event in events)
    keys = dict.fromkeys((name, phase) for phase, *names in shapes for name in names)
    stored = _stored_series(run, keys)
    if new := [MetricSeries(run=run, name=name, phase=phase) for name, phase in keys if (name, phase) not in stored]:
        MetricSeries.objects.bulk_create(new)
        return _stored_series(run, keys)
    return stored


def _stored_series(run: Run, keys: Collection[tuple[str, str]]) -> dict[tuple[str, str], Row]:
    rows = select_rows(MetricSeries, "run_id = %s AND name = ANY(%s)", run.id, [name for name, _ in keys])
    return {key: row for row in rows if (key := (row["name"], row["phase"])) in keys}
