"""Metric points and reward curves for charts, in queries whose cost does not grow with the run."""

import math
import struct
import sys
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db import connection

from runs.models import MetricSeries, Run
from runs.models.attempt import Rates
from runs.protocol.vocabulary import Phase

# The most that a series is thinned to. An outline holds as many.
CHART_POINTS = 1000
# A point as Postgres's binary functions write it, which is several times faster to read than a row. No step is -1.
_PACKED = struct.Struct("!qqd")
# Whatever the outline does not cover yet comes from the points, so a chart is right even where there is no outline.
_CANDIDATES = """
    SELECT series, coalesce(outline.points, '') || (
        SELECT coalesce(
            string_agg(int8send(seq) || int8send(coalesce(step, -1)) || float8send(value), '' ORDER BY seq), ''
        )
        FROM runs_metricpoint WHERE series_id = series AND seq > coalesce(outline.count, 0)
    )
    FROM unnest(%s::bigint[]) AS series LEFT JOIN runs_metricoutline AS outline ON outline.series_id = series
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


class Point(NamedTuple):
    # The point's place in its series, from 1; it stands in for a step that was not reported.
    seq: int
    step: int | None
    value: float


def thinned_series(ids: list[int], most: int = CHART_POINTS) -> dict[int, list[Point]]:
    """By the series' ids, in order of arrival, thinned to at most `most` points."""
    if not ids:
        return {}
    with connection.cursor() as cursor:
        cursor.execute(_CANDIDATES, [ids])
        return {owner: _thinned(packed, most) for owner, packed in cursor.fetchall()}


def pack(points: list[Point]) -> bytes:
    return b"".join([_PACKED.pack(seq, -1 if step is None else step, value) for seq, step, value in points])


def _thinned(packed: bytes, most: int) -> list[Point]:
    if not packed:
        return []
    seqs, steps, values = (_column(packed, place, kind) for place, kind in enumerate("qqd"))
    kept = range(len(seqs)) if seqs[-1] <= most else _extremes(seqs, values.tolist(), most)
    return [Point(seqs[index], None if steps[index] < 0 else steps[index], values[index]) for index in kept]


def _column(packed: bytes, place: int, kind: str) -> "array[Any]":
    column = array(kind, packed)[place::3]
    if sys.byteorder == "little":
        column.byteswap()
    return column


def _extremes(seqs: Sequence[int], values: list[float], most: int) -> list[int]:
    """The places of the first and the last point, and of each stretch's lowest and highest, so no spike is lost.

    A stretch's width is a power of two. Wider ones are then made of whole narrower ones, so thinning an outline gives
    what thinning every point would.
    """
    width = 1 << ((seqs[-1] - 1) // (most // 2 - 1)).bit_length()
    ranks: list[Any] = values
    if math.isnan(sum(values)):
        # NaN counts as the highest, so that the gap shows.
        ranks = [(math.isnan(value), 0 if math.isnan(value) else value) for value in values]
    kept, start = {0, len(seqs) - 1}, 0
    for bound in range(width, seqs[-1] + width, width):
        end = bisect_right(seqs, bound, start)
        if stretch := ranks[start:end]:
            kept.add(start + stretch.index(min(stretch)))
            kept.add(start + stretch.index(max(stretch)))
        start = end
    return sorted(kept)


def points_by_series(series: list[MetricSeries], most: int = CURVE_POINTS) -> dict[int, list[Point]]:
    return thinned_series([each.id for each in series], most)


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
