"""Updates the counters of phases and steps, and the spans from which a long reward curve is drawn."""

import math
from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db import connection
from django.db.models import Max, Min

from runs.actions.ingest.rows import upsert
from runs.evidence.record import ResultLine
from runs.models import PartTally, PhaseTally, Run, SpanTally, StepTally
from runs.protocol.events import TaskCompleted, TaskEvent
from runs.protocol.manifest import ResultRow
from runs.protocol.vocabulary import CHECKPOINT_PHASES, Outcome
from runs.queries.metrics import MOST_BUCKETS

COUNTERS = ["passed", "failed", "scored", "errors", "in_progress", "rewarded", "reward_sum"]
COUNTER_OF = {Outcome.PASSED: "passed", Outcome.FAILED: "failed", Outcome.SCORED: "scored", Outcome.ERROR: "errors"}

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


class Tallies:
    """What a batch adds to the counters of its phases and steps. The caller holds the run's lock."""

    def __init__(self, run: Run, now: datetime) -> None:
        self._run = run
        self._now = now
        self._added: dict[tuple[str, int | None], dict[str, Any]] = defaultdict(_zeros)
        self._parts: dict[tuple[str, int, str], list[float]] = defaultdict(list)
        self._checkpoints: dict[str, PhaseTally] = {}

    def start(self, event: TaskEvent | ResultRow) -> None:
        self._added[event.phase, event.step]["in_progress"] += 1

    def complete(self, event: TaskCompleted, *, was_started: bool) -> None:
        self.count(event.phase, event.step, event.outcome, event.finite_reward, was_started)
        self.count_parts(event)

    def count_parts(self, result: TaskCompleted | ResultLine) -> None:
        if result.reward_parts and result.step is not None and result.outcome != Outcome.ERROR:
            for name, score in result.reward_parts.items():
                self._parts[result.phase, result.step, name].append(score)

    def count(
        self, phase: str, step: int | None, outcome: Outcome, reward: float | None, was_started: bool = False
    ) -> None:
        added = self._added[phase, step]
        added[COUNTER_OF[outcome]] += 1
        added["in_progress"] -= was_started
        if reward is not None and outcome != Outcome.ERROR:
            added["rewarded"] += 1
            added["reward_sum"] += reward

    def save(self) -> None:
        run_id, times = self._run.id, {"first_at": self._now, "last_at": self._now}
        phases: dict[str, dict[str, Any]] = {}
        steps = []
        for (phase, step), added in self._added.items():
            if phase in CHECKPOINT_PHASES:
                self._add_to_checkpoint(phase, step, added)
            else:
                total = phases.setdefault(phase, {"run_id": run_id, "phase": phase, **times, **_zeros()})
                for counter in COUNTERS:
                    total[counter] += added[counter]
            if step is not None:
                steps.append({"run_id": run_id, "phase": phase, "step": step, **added})
        upsert(
            PhaseTally, phases.values(), f"ON CONFLICT (run_id, phase) {_adding(*COUNTERS)}, last_at = EXCLUDED.last_at"
        )
        for tally in self._checkpoints.values():
            tally.save()
        upsert(StepTally, steps, f"ON CONFLICT (run_id, phase, step) {_adding(*COUNTERS)}")
        parts = [
            {"run_id": run_id, "phase": phase, "step": step, "name": name, "count": len(scores), "total": sum(scores)}
            for (phase, step, name), scores in self._parts.items()
        ]
        upsert(PartTally, parts, f"ON CONFLICT (run_id, step, phase, name) {_adding('count', 'total')}")
        _roll_up_curve(run_id, [(row["phase"], row["step"]) for row in steps])

    def _add_to_checkpoint(self, phase: str, step: int | None, added: dict[str, Any]) -> None:
        if phase not in self._checkpoints:
            new = PhaseTally(run_id=self._run.id, phase=phase, step=step, first_at=self._now)
            self._checkpoints[phase] = self._run.phase_tallies.filter(phase=phase).first() or new
        tally = self._checkpoints[phase]
        tally.last_at = self._now
        if _order(step) < _order(tally.step):
            tally.earlier_attempts += sum(added[counter] for counter in COUNTER_OF.values())
            return
        if is_later := step != tally.step:
            tally.step, tally.earlier_attempts = step, tally.earlier_attempts + tally.attempts
            tally.mixed = False
        for counter in COUNTERS:
            setattr(tally, counter, added[counter] + (0 if is_later else getattr(tally, counter)))


def _adding(*counters: str) -> str:
    return "DO UPDATE SET " + ", ".join(f"{counter} = old.{counter} + EXCLUDED.{counter}" for counter in counters)


def _order(step: int | None) -> float:
    return math.inf if step is None else step


def _zeros() -> dict[str, Any]:
    return dict.fromkeys(COUNTERS, 0)


def _roll_up_curve(run_id: UUID, touched: Collection[tuple[str, int]]) -> None:
    """Updates the spans of long phases after these steps' tallies have changed. The caller holds the run's lock."""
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
