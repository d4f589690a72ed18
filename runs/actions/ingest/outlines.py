"""Keeps each long series thinned for its chart, mostly beside the requests that bring its points."""

from collections.abc import Iterable

from django.db.models import F, QuerySet
from django.db.models.functions import Coalesce

from runs.models import MetricOutline, MetricSeries, Run
from runs.queries.metrics import pack, thinned_series

# A series is outlined again once this many of its points are not covered.
SLOW_OUTLINE_EVERY = 256
# However far the reconciler is behind, a chart reads fewer points than this beside the outline.
OUTLINE_EVERY = 131_072


def outline_live_runs() -> None:
    outline_runs(Run.objects.filter(concluded_at=None))


def outline_runs(runs: QuerySet[Run]) -> None:
    """It needs no lock: points are only added, so an outline of fewer of them is still right."""
    series = MetricSeries.objects.filter(run__in=runs).alias(uncovered=F("count") - Coalesce("outline__count", 0))
    _renew(series.filter(uncovered__gte=SLOW_OUTLINE_EVERY).values_list("id", flat=True))


def renew_outlines(series: list[MetricSeries], earlier: dict[int, int]) -> None:
    """`earlier` has each series' count before this batch."""
    _renew(each.id for each in series if each.count // OUTLINE_EVERY > earlier[each.id] // OUTLINE_EVERY)


def _renew(ids: Iterable[int]) -> None:
    for owner in ids:
        if points := thinned_series([owner])[owner]:
            outline = MetricOutline(series_id=owner, count=points[-1].seq, points=pack(points))
            MetricOutline.objects.bulk_create(
                [outline], update_conflicts=True, unique_fields=["series"], update_fields=["count", "points"]
            )
