"""What charts need, in a number of queries and rows that does not grow with the run."""

from runs.models import MetricPoint, MetricSeries
from runs.queries.metrics import Point, points_of

CURVE_POINTS = 400


def points_by_series(series: list[MetricSeries]) -> dict[int, list[Point]]:
    points = {each.id: points_of(each, CURVE_POINTS) for each in series if each.count > CURVE_POINTS}
    short = MetricPoint.objects.filter(series__in=[each.id for each in series if each.id not in points])
    for owner, seq, step, value in short.order_by("seq").values_list("series_id", "seq", "step", "value"):
        points.setdefault(owner, []).append(Point(seq, step, value))
    return points
