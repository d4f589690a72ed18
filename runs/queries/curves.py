"""What the pages' charts need, in a number of queries and rows that does not grow with the run."""

from runs.models import MetricSeries
from runs.queries.metrics import Point, thinned_series

CURVE_POINTS = 400


def points_by_series(series: list[MetricSeries], most: int = CURVE_POINTS) -> dict[int, list[Point]]:
    return thinned_series([each.id for each in series], most)
