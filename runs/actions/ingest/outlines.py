"""Keeps each long series thinned as it arrives, for its chart."""

from runs.actions.ingest.rows import Row
from runs.models import MetricOutline
from runs.queries.metrics import pack, thinned_series

# A chart reads fewer points than this beside the outline, and most batches pay nothing.
OUTLINE_EVERY = 4096
# A series that grows by a point or two at a time is a running job's, whose page is open, and can afford it more often.
SLOW_OUTLINE_EVERY, FEW_POINTS = 256, 8


def renew_outlines(series: list[Row], earlier: dict[int, int]) -> None:
    """`earlier` has each series' count before this batch. The caller holds the run's lock."""
    due = [each["id"] for each in series if _is_due(earlier[each["id"]], each["count"])]
    outlines = [
        MetricOutline(series_id=owner, count=points[-1].seq, points=pack(points))
        for owner, points in thinned_series(due).items()
    ]
    if outlines:
        MetricOutline.objects.bulk_create(
            outlines, update_conflicts=True, unique_fields=["series"], update_fields=["count", "points"]
        )


def _is_due(before: int, after: int) -> bool:
    every = SLOW_OUTLINE_EVERY if after - before <= FEW_POINTS else OUTLINE_EVERY
    return after // every > before // every
