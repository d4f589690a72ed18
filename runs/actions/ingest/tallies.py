from collections.abc import Collection
from datetime import datetime
from typing import Any

from django.db.models import Q

from runs.actions.ingest.rows import update_rows
from runs.models import PhaseTally, Run, StepTally
from runs.models.tally import Tally
from runs.protocol.events import TaskCompleted, TaskEvent
from runs.protocol.vocabulary import Outcome

COUNTERS = ["passed", "failed", "scored", "errors", "in_progress", "rewarded", "reward_sum"]
COUNTER_OF = {Outcome.PASSED: "passed", Outcome.FAILED: "failed", Outcome.SCORED: "scored", Outcome.ERROR: "errors"}


class Tallies:
    """The counters that a batch touches. The caller holds the run's lock."""

    def __init__(self, run: Run, events: list[TaskEvent], now: datetime) -> None:
        self._run = run
        self._now = now
        steps = Q(step__in={event.step for event in events}, phase__in={event.phase for event in events})
        self._phases = {tally.phase: tally for tally in PhaseTally.objects.filter(run=run)}
        self._steps = {(tally.phase, tally.step): tally for tally in StepTally.objects.filter(steps, run=run)}

    def start(self, event: TaskEvent) -> None:
        for tally in self._of(event):
            tally.in_progress += 1

    def complete(self, event: TaskCompleted, *, was_started: bool) -> None:
        counter = COUNTER_OF[event.outcome]
        for tally in self._of(event):
            setattr(tally, counter, getattr(tally, counter) + 1)
            tally.in_progress -= was_started
            if event.finite_reward is not None and event.outcome != Outcome.ERROR:
                tally.rewarded += 1
                tally.reward_sum += event.finite_reward

    def save(self) -> None:
        _save(PhaseTally, self._phases.values(), [*COUNTERS, "last_at"])
        _save(StepTally, self._steps.values(), COUNTERS)

    def _of(self, event: TaskEvent) -> list[Tally]:
        if event.phase not in self._phases:
            self._phases[event.phase] = PhaseTally(run=self._run, phase=event.phase, first_at=self._now)
        phase = self._phases[event.phase]
        phase.last_at = self._now
        if event.step is None:
            return [phase]
        if (event.phase, event.step) not in self._steps:
            self._steps[event.phase, event.step] = StepTally(run=self._run, phase=event.phase, step=event.step)
        return [phase, self._steps[event.phase, event.step]]


def _save(model: Any, tallies: Collection[Tally], columns: list[str]) -> None:
    stored = [{name: getattr(tally, name) for name in ("id", *columns)} for tally in tallies if tally.pk]
    update_rows(model, stored, columns)
    model.objects.bulk_create(tally for tally in tallies if not tally.pk)
