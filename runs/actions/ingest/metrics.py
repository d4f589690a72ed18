import math
from collections.abc import Collection, Iterator, Sequence

from runs.actions.ingest.metric_ids import MetricIds
from runs.actions.ingest.outlines import renew_outlines
from runs.actions.ingest.rows import Row, copy_rows, insert_rows, select_rows, stored_rows
from runs.models import MetricPoint, MetricSeries, Run
from runs.protocol.events import AnyMetric
from runs.protocol.text import json_number
from teams.rows import fetch

# For fewer, a look for each is as quick as a look at their stretch.
MANY_EVENTS = 64
_POINT = ("id", "series_id", "seq", "step", "value", "source")
_TOTALS = "ON CONFLICT (id) DO UPDATE SET count = EXCLUDED.count, last_value = EXCLUDED.last_value"
# By name and phase.
Series = dict[tuple[str, str], Row]


def store_metrics(run: Run, events: Sequence[AnyMetric]) -> int:
    """Returns how many of the events were new. The caller holds the run's lock."""
    if not events:
        return 0
    series = _series_of(run, events)
    earlier = {each["id"]: each["count"] for each in series.values()}
    if fresh := _fresh(run, events, series):
        copy_rows(MetricPoint, _POINT, _points(run, fresh, series))
        totals = [
            each | {"last_value": json_number(each["last_value"])}
            for each in series.values()
            if each["count"] > earlier[each["id"]]
        ]
        insert_rows(MetricSeries, totals, _TOTALS)
        renew_outlines(totals, earlier)
    return len(fresh)


class MetricWriter:
    """Kept for programs that use it. It writes each event as it is added, so `store_metrics` is far quicker."""

    def __init__(self, run: Run, events: Sequence[AnyMetric]) -> None:
        self._run = run

    def add(self, event: AnyMetric) -> bool:
        """False for a duplicate."""
        return store_metrics(self._run, [event]) == 1

    def save(self) -> None:
        """`add` leaves nothing to write."""


def _points(run: Run, events: dict[bytes, AnyMetric], series: Series) -> Iterator[tuple[object, ...]]:
    """It counts each in its series."""
    for key, event in events.items():
        phase, step, source = event.phase or "", event.step, event.source
        for place, (name, value) in enumerate(event.values.items()):
            owner = series[name, phase]
            owner["count"] = seq = owner["count"] + 1
            owner["last_value"] = value
            if not math.isfinite(value):
                run.not_finite = run.not_finite or name
            # The event's first point carries its id, and so stands for all. The others' lie beside it in the index.
            point = (int.from_bytes(key) ^ place).to_bytes(16) if place else key
            yield point, owner["id"], seq, step, value + 0.0, source


def _fresh(run: Run, events: Sequence[AnyMetric], series: Series) -> dict[bytes, AnyMetric]:
    """The events that repeat no other, by id."""
    id_of = MetricIds(run.id, {key for key, each in series.items() if not each["ids_by_step"]}).of
    fresh: dict[bytes, AnyMetric] = {}
    for event in events:
        fresh.setdefault(id_of(event), event)
    if len(fresh) < MANY_EVENTS or _has_points_between(min(fresh), max(fresh)):
        for key in stored_rows(MetricPoint, fresh):
            del fresh[key]
    return fresh


def _has_points_between(lowest: bytes, highest: bytes) -> bool:
    """Later steps have higher ids, so new events mostly lie in an empty stretch of the index."""
    following = "SELECT id FROM runs_metricpoint WHERE id >= %s ORDER BY id LIMIT 1"
    return any(key.bytes <= highest for (key,) in fetch(following, [lowest.hex()]))


def _series_of(run: Run, events: Sequence[AnyMetric]) -> Series:
    """Those that the run does not have yet are made."""
    shapes = dict.fromkeys([(event.phase or "", *event.values) for event in events])
    keys = dict.fromkeys((name, phase) for phase, *names in shapes for name in names)
    stored = _stored_series(run, keys)
    if new := [key for key in keys if key not in stored]:
        MetricSeries.objects.bulk_create(
            MetricSeries(run=run, name=name, phase=phase, ids_by_step=True) for name, phase in new
        )
        return _stored_series(run, keys)
    return stored


def _stored_series(run: Run, keys: Collection[tuple[str, str]]) -> Series:
    rows = select_rows(MetricSeries, "run_id = %s AND name = ANY(%s)", run.id, [name for name, _ in keys])
    return {key: row for row in rows if (key := (row["name"], row["phase"])) in keys}
