"""Metric points and reward curves for charts, in queries whose cost does not grow with the run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from django.db import connection

from runs.models import Run
from runs.models.attempt import Rates
from runs.protocol.vocabulary import Phase

# The most that a series is thinned to. An outline holds as many.
CHART_POINTS = 1000
# As Postgres's binary functions write a point, which is several times faster to read than a row. `seq` is its place in
# its series, from 1. An unknown step is -1, and an unknown time NaN.
_STORED = np.dtype([("seq", ">i8"), ("step", ">i8"), ("value", ">f8"), ("time", ">f8")])
# A point that thinning keeps also stands for those dropped just before it: it has the sum and the number of the finite
# ones, itself included. Highs and lows alone would smooth a reward of 0 or 1 to a half, whatever its mean.
POINT = np.dtype([*_STORED.descr, ("total", ">f8"), ("weight", ">f8")])
Points = np.ndarray[Any, np.dtype[Any]]
_PACKED = """
    SELECT string_agg(
        int8send(seq) || int8send(coalesce(step, -1)) || float8send(value) || float8send(coalesce(wall_time, 'NaN')),
        '' ORDER BY seq
    )
    FROM runs_metricpoint WHERE series_id = series
"""
# Whatever the outline does not cover yet comes from the points, so a chart is right even where there is no outline.
_CANDIDATES = f"""
    SELECT series, outline.kept, ({_PACKED} AND seq > coalesce(outline.count, 0))
    FROM unnest(%s::bigint[]) AS series LEFT JOIN runs_metricoutline AS outline ON outline.series_id = series
"""
_PARTS = f"""
    SELECT series, NULL, ({_PACKED} AND seq BETWEEN low AND high)
    FROM unnest(%s::bigint[], %s::bigint[], %s::bigint[]) AS part (series, low, high)
"""

CURVE_POINTS = 400

MOST_BUCKETS = 400
# Sums, so that a bucket's rate weighs each of its attempts equally. A phase with no spans is short, or was stored
# before there were any.
_BUCKETS = """
    SELECT phase, step, steps, passed, failed, rewarded, reward_sum FROM runs_spantally WHERE run_id = %(run)s
    UNION ALL
    SELECT each.phase, sums.* FROM unnest(%(phases)s::text[]) AS each (phase), LATERAL (
        SELECT max(step), count(*), sum(passed)::bigint, sum(failed)::bigint, sum(rewarded)::bigint, sum(reward_sum)
        FROM (
            SELECT *, ntile(%(most)s) OVER (ORDER BY step) AS bucket FROM runs_steptally
            WHERE run_id = %(run)s AND phase = each.phase
                AND NOT EXISTS (SELECT FROM runs_spantally WHERE run_id = %(run)s AND phase = each.phase)
        ) AS numbered
        GROUP BY bucket
    ) AS sums
    ORDER BY step
"""


def thinned_series(ids: list[int], most: int = CHART_POINTS) -> dict[int, Points]:
    """By the series' ids, in order of arrival, thinned to at most `most` points."""
    return _read(_CANDIDATES, [ids], most) if ids else {}


def thinned_parts(parts: dict[int, tuple[int, int]], most: int) -> dict[int, Points]:
    """Of each series, the points from one `seq` to another. It reads every one of them."""
    return _read(_PARTS, [list(parts), *map(list, zip(*parts.values(), strict=True))], most) if parts else {}


def _read(query: str, parameters: list[Any], most: int) -> dict[int, Points]:
    with connection.cursor() as cursor:
        cursor.execute(query, parameters)
        rows = cursor.fetchall()
    return {
        owner: _thinned(
            np.frombuffer((outline or b"") + _weighed(np.frombuffer(rest or b"", _STORED)).data, POINT), most
        )
        for owner, outline, rest in rows
    }


def points_of(rows: list[tuple[int, int, float, float]]) -> Points:
    """From each one's seq, step, value and time."""
    return _weighed(np.array(rows, _STORED))


def _weighed(stored: Points) -> Points:
    points = np.empty(len(stored), POINT)
    points[["seq", "step", "value", "time"]] = stored
    points["weight"] = finite = np.isfinite(stored["value"])
    points["total"] = np.where(finite, stored["value"], 0)
    return points


@np.errstate(over="ignore", invalid="ignore")
def _thinned(points: Points, most: int) -> Points:
    """The first and the last point, and each stretch's lowest and highest, so no spike is lost.

    A stretch's width is a power of two. Wider ones are then made of whole narrower ones, so thinning an outline gives
    what thinning every point would.
    """
    if not len(points) or (offsets := points["seq"] - points["seq"][0])[-1] < most:
        return points
    stretches = offsets >> (int(offsets[-1]) // (most // 2 - 1)).bit_length()
    starts, last = np.flatnonzero(np.diff(stretches, prepend=-1)), len(points) - 1
    values, sizes = points["value"].astype(float), np.diff(starts, append=len(points))
    lowest = values == np.fmin.reduceat(values, starts).repeat(sizes)
    # NaN counts as the highest, so that the gap shows.
    highest = (values == np.maximum.reduceat(values, starts).repeat(sizes)) | np.isnan(values)
    firsts = [np.minimum.reduceat(np.where(marks, np.arange(len(points)), last), starts) for marks in (lowest, highest)]
    places = np.unique(np.concatenate([[0, last], *firsts]))
    kept = points[places]
    for column in ("total", "weight"):
        kept[column] = np.add.reduceat(points[column], np.append(0, places[:-1] + 1))
    return kept


@dataclass
class Bucket(Rates):
    """It stands for the `steps` reported steps that end at its own."""

    phase: str
    step: int
    steps: int
    passed: int
    failed: int
    rewarded: int
    reward_sum: float


def step_buckets(run: Run) -> list[Bucket]:
    """Of every phase, in order of step."""
    with connection.cursor() as cursor:
        cursor.execute(_BUCKETS, {"run": run.id, "phases": [phase.value for phase in Phase], "most": MOST_BUCKETS})
        return [Bucket(*row) for row in cursor.fetchall()]
