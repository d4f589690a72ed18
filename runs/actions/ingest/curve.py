"""Keeps the spans from which the reward curve of a long phase is drawn. A short one has none."""

from collections.abc import Collection
from uuid import UUID

from django.db import connection
from django.db.models import Max, Min

from runs.models import SpanTally, StepTally
from runs.queries.reward_curve import MOST_BUCKETS

# From the steps' own tallies and not from the batch, so that an event that comes late cannot leave a span wrong.
_ADD_UP = """
    INSERT INTO runs_spantally (run_id, phase, width, number, steps, step, passed, failed, rewarded, reward_sum)
    SELECT %(run)s, %(phase)s, %(width)s, number, sums.* FROM unnest(%(numbers)s::bigint[]) AS number, LATERAL (
        SELECT count(*), max(step), sum(passed), sum(failed), sum(rewarded), sum(reward_sum) FROM runs_steptally
        WHERE run_id = %(run)s AND phase = %(phase)s
            AND step BETWEEN number * %(width)s AND number * %(width)s + (%(width)s - 1)
    ) AS sums WHERE sums.count > 0
    ON CONFLICT (run_id, phase, number) DO UPDATE SET steps = EXCLUDED.steps, step = EXCLUDED.step,
        passed = EXCLUDED.passed, failed = EXCLUDED.failed, rewarded = EXCLUDED.rewarded,
        reward_sum = EXCLUDED.reward_sum
"""


def roll_up_curve(run_id: UUID, touched: Collection[tuple[str, int]]) -> None:
    """After the tallies of these phases' steps have changed. The caller holds the run's lock."""
    for phase in {str(phase) for phase, _ in touched}:
        extent = StepTally.objects.filter(run_id=run_id, phase=phase).aggregate(first=Min("step"), last=Max("step"))
        width = 1 << ((extent["last"] - extent["first"]) // (MOST_BUCKETS - 1)).bit_length()
        if width == 1:
            continue
        spans = SpanTally.objects.filter(run_id=run_id, phase=phase)
        if spans.filter(width=width).exists():
            numbers = list({step // width for each, step in touched if each == phase})
        else:
            spans.delete()
            numbers = list(range(extent["first"] // width, extent["last"] // width + 1))
        with connection.cursor() as cursor:
            cursor.execute(_ADD_UP, {"run": run_id, "phase": phase, "width": width, "numbers": numbers})
