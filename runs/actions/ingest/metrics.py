"""Stores metric points, and keeps a thinned outline of each long series for its chart."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from uuid import UUID, uuid4

from django.db.models import F, Max, QuerySet
from django.db.models.functions import Coalesce

from heldout.protocol import GPU_IDLE, SYSTEM_PREFIX
from runs.actions.ingest.rows import bulk_copy, row_id
from runs.models import MetricOutline, MetricPoint, MetricSeries, Run
from runs.protocol.events import Metric
from runs.protocol.parsing import json_fingerprint, metric_content
from runs.queries.metrics import thinned_series

# By name and phase.
Series = dict[tuple[str, str], MetricSeries]

# A series is outlined again once this many of its points are not covered.
SLOW_OUTLINE_EVERY = 256
# However far the reconciler is behind, a chart reads fewer points than this beside the outline.
OUTLINE_EVERY = 131_072


def store_metrics(run: Run, events: Sequence[Metric], arrived: float | None = None) -> int:
    """Returns how many of the events were new. The caller holds the run's lock."""
    if not events:
        return 0
    series = _series_of(run, events)
    earlier = {each.id: each.count for each in series.values()}
    fresh: dict[UUID, Metric] = {}
    for event in events:
        fresh.setdefault(_event_id(run, event, series), event)
    for key in MetricPoint.objects.filter(id__in=list(fresh)).values_list("id", flat=True):
        del fresh[key]
    bulk_copy(MetricPoint, _points(run, fresh, series, arrived))
    grown = [each for each in series.values() if each.count > earlier[each.id]]
    MetricSeries.objects.bulk_create(
        grown, update_conflicts=True, unique_fields=["id"], update_fields=["count", "last_value"]
    )
    _renew(each.id for each in grown if each.count // OUTLINE_EVERY > earlier[each.id] // OUTLINE_EVERY)
    return len(fresh)


def store_system_metrics(run: Run, events: Sequence[Metric], arrived: float) -> None:
    """Heldout's own measurements say nothing of whether the job reports, or of what it reports."""
    not_finite = run.not_finite
    store_metrics(run, events, arrived)
    run.not_finite = not_finite
    if any(name.endswith(GPU_IDLE) for event in events for name in event.values):
        # Each rank has a series of its own.
        idle = run.metric_series.filter(name__startswith=SYSTEM_PREFIX, name__endswith=GPU_IDLE)
        longest = idle.filter(last_value__lt=math.inf).aggregate(seconds=Max("last_value"))["seconds"]
        Run.with_deleted.filter(pk=run.pk).update(gpu_idle_seconds=longest)


def _series_of(run: Run, events: Sequence[Metric]) -> Series:
    """Creates those that the run does not have yet."""
    keys = dict.fromkeys((name, event.phase or "") for event in events for name in event.values)
    series = {(each.name, each.phase): each for each in run.metric_series.filter(name__in={name for name, _ in keys})}
    new = [MetricSeries(run=run, name=key[0], phase=key[1], ids_by_step=True) for key in keys if key not in series]
    return series | {(each.name, each.phase): each for each in MetricSeries.objects.bulk_create(new)}


def _event_id(run: Run, event: Metric, series: Series) -> UUID:
    """A repeated event gets the same id. Stored points depend on this formula."""
    # With neither a step nor an id, an equal value may well be a new measurement.
    if event.step is None and event.event_id is None:
        return uuid4()
    if event.step is None or not all(series[name, event.phase or ""].ids_by_step for name in event.values):
        return row_id(run.id, json_fingerprint(event).hex())
    # In the order of a run's steps, so that a batch fills a few pages of the index and not one for each event.
    content = hashlib.blake2b(run.id.bytes + metric_content(event), digest_size=9).digest()
    return UUID(bytes=run.id.bytes[-3:] + (event.step % 2**32).to_bytes(4) + content)


def _points(run: Run, events: dict[UUID, Metric], series: Series, arrived: float | None) -> Iterator[MetricPoint]:
    """Counts each point in its series."""
    for key, event in events.items():
        for place, (name, value) in enumerate(event.values.items()):
            owner = series[name, event.phase or ""]
            owner.count += 1
            # Adding 0.0 turns -0.0 into 0.0.
            owner.last_value = value + 0.0
            if not math.isfinite(value):
                run.not_finite = run.not_finite or name
            # The event's first point carries its id, and so stands for all. The others' lie beside it in the index.
            yield MetricPoint(
                id=UUID(int=key.int ^ place),
                series_id=owner.id,
                seq=owner.count,
                step=event.step,
                value=owner.last_value,
                source=event.source,
                wall_time=event.wall_time or arrived,
            )


def outline_live_runs() -> None:
    outline_runs(Run.objects.filter(concluded_at=None))


def outline_all_runs() -> None:
    """An upgrade that changes what an outline holds deletes them all."""
    outline_runs(Run.objects.all())


def outline_runs(runs: QuerySet[Run]) -> None:
    """It needs no lock: points are only added, so an outline of fewer of them is still right."""
    series = MetricSeries.objects.filter(run__in=runs).alias(uncovered=F("count") - Coalesce("outline__count", 0))
    _renew(series.filter(uncovered__gte=SLOW_OUTLINE_EVERY).values_list("id", flat=True))


def _renew(ids: Iterable[int]) -> None:
    for owner in ids:
        if len(points := thinned_series([owner])[owner]):
            outline = MetricOutline(series_id=owner, count=int(points["seq"][-1]), kept=points.tobytes())
            MetricOutline.objects.bulk_create(
                [outline], update_conflicts=True, unique_fields=["series"], update_fields=["count", "kept"]
            )
