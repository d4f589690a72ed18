"""A run's tallies by step, in one query whose cost does not grow with the run."""

from typing import NamedTuple

from django.db import connection

from runs.models import Run
from runs.protocol.vocabulary import Phase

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


class Bucket(NamedTuple):
    """It stands for the `steps` reported steps that end at its own."""

    phase: str
    step: int
    steps: int
    passed: int
    failed: int
    rewarded: int
    reward_sum: float

    @property
    def graded(self) -> int:
        return self.passed + self.failed

    @property
    def pass_rate(self) -> float | None:
        return self.passed / self.graded if self.graded else None

    @property
    def mean_reward(self) -> float | None:
        return self.reward_sum / self.rewarded if self.rewarded else None


def step_buckets(run: Run) -> list[Bucket]:
    """Of every phase, in order of step."""
    with connection.cursor() as cursor:
        cursor.execute(_BUCKETS, {"run": run.id, "phases": [phase.value for phase in Phase], "most": MOST_BUCKETS})
        return list(map(Bucket._make, cursor.fetchall()))
