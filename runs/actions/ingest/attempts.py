from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Avg, Case, Count, F, FloatField, Max, Min, Q, QuerySet, Sum, When
from django.utils import timezone

from runs.actions.ingest.rows import bulk_copy, row_id, upsert
from runs.actions.ingest.tallies import COUNTER_OF, Tallies
from runs.evidence.record import ResultLine
from runs.evidence.statistics import sign_flip_bound
from runs.models import Attempt, PhaseTally, Run, Trace
from runs.protocol.events import (
    REWARD_NOT_FINITE,
    TRACE_DROPPED,
    Event,
    EventError,
    Grading,
    TaskCompleted,
    TaskEvent,
)
from runs.protocol.manifest import reply_digest
from runs.protocol.parsing import agrees, fingerprint
from runs.protocol.vocabulary import Outcome, Phase, RunKind

# MERGED attempts.py:
IDENTITY = ("phase", "task_id", "attempt", "step", "harness", "group", "source")
CHANGING = (
    *("outcome", "reward", "duration_ms", "message", "note", "grading", "usage"),
    *("has_trace", "start_fingerprint", "completion_fingerprint"),
)
DISAGREES = (
    "This event disagrees with an earlier one for the same task, attempt and step. "
    "Repeated samples need distinct `attempt` numbers."
)
_MERGE = "ON CONFLICT (attempt_id) DO UPDATE SET content = old.content || EXCLUDED.content"
_NO_GRADING = Grading()


class AttemptWriter:
    """Folds one batch's task events into attempts, traces and tallies. The caller holds the run's lock."""

    def __init__(self, run: Run, events: list[TaskEvent], now: datetime) -> None:
        self._run = run
        self._tallies = Tallies(run, now)
        self._now = now
        self._ids = {identity: row_id(run.id, *identity) for identity in map(TaskEvent.identity, events)}
        self._stored = Attempt.objects.in_bulk(self._ids.values())
        self._had_trace = {key for key, attempt in self._stored.items() if attempt.has_trace}
        self._changed: dict[UUID, Attempt] = {}
        self._new: dict[UUID, Attempt] = {}
        self._traces: dict[UUID, dict[str, Any]] = {}

    def add(self, event: TaskEvent, *, oversized: bool) -> bool:
        """False for a duplicate. Raises EventError for a repeat that disagrees."""
        key = self._ids[event.identity()]
        attempt = self._stored.get(key) or self._new.get(key) or self._new_attempt(key, event)
        column = "completion_fingerprint" if isinstance(event, TaskCompleted) else "start_fingerprint"
        if earlier := getattr(attempt, column):
            self._run.events_repeated += 1
            if not agrees(event, earlier):
                raise EventError(DISAGREES)
            return False
        if isinstance(event, TaskCompleted):
            self._complete(attempt, event)
        else:
            self._start(attempt, event)
        setattr(attempt, column, fingerprint(event))
        self._keep_trace(attempt, event, oversized=oversized)
        if key in self._stored:
            self._changed[key] = attempt
        return True

    def save(self) -> None:
        if self._new:
            bulk_copy(Attempt, self._new.values())
        Attempt.objects.bulk_create(
            self._changed.values(), batch_size=1000, update_conflicts=True, unique_fields=["id"], update_fields=CHANGING
        )
        merged = [{"attempt_id": key, "content": self._traces.pop(key)} for key in self._had_trace & set(self._traces)]
        upsert(Trace, merged, _MERGE)
        if self._traces:
            bulk_copy(Trace, (Trace(attempt_id=key, content=content) for key, content in self._traces.items()))
        self._tallies.save()

    def _new_attempt(self, key: UUID, event: TaskEvent) -> Attempt:
        self._run.last_seq += 1
        identity = dict(zip(IDENTITY, event.identity(), strict=True))
        self._new[key] = Attempt(id=key, run_id=self._run.id, seq=self._run.last_seq, received_at=self._now, **identity)
        return self._new[key]

    def _start(self, attempt: Attempt, event: TaskEvent) -> None:
        if not attempt.outcome:
            self._tallies.start(event)
        attempt.message = attempt.message or event.message

    def _complete(self, attempt: Attempt, event: TaskCompleted) -> None:
        self._tallies.complete(event, was_started=bool(attempt.start_fingerprint))
        attempt.outcome, attempt.reward = event.outcome, event.finite_reward
        attempt.duration_ms = _without_negative_zero(event.duration_ms)
        attempt.message = event.message or attempt.message
        attempt.grading = self._grading(event)
        attempt.usage = event.usage and vars(event.usage)
        if event.reward is not None and attempt.reward is None:
            _note(attempt, REWARD_NOT_FINITE)
            self._run.not_finite = self._run.not_finite or "reward"

    def _grading(self, event: TaskCompleted) -> dict[str, Any] | None:
        """A comparison tells unchanged replies by their hashes. A recipe's rows must stay as its job digested them."""
        if event.output is None or event.phase == Phase.TRAINING or self._run.kind == RunKind.MANAGED:
            return vars(event.grading) if event.grading else None
        grading = event.grading or _NO_GRADING
        return vars(grading) | {"reply_sha256": grading.reply_sha256 or reply_digest(event.output)}

    def _keep_trace(self, attempt: Attempt, event: TaskEvent, *, oversized: bool) -> None:
        # First, because a very long line has lost its large fields before it gets here.
        if oversized:
            _note(attempt, TRACE_DROPPED)
        elif trace := event.trace():
            attempt.has_trace = True
            self._traces.setdefault(attempt.id, {}).update(trace)


def copy_results(run: Run, results: list[ResultLine]) -> None:
    """Adds attempts that another run stored. The caller saves the run's `last_seq`."""
    now = timezone.now()
    bulk_copy(Attempt, [_attempt_of(run, result, now) for result in results])
    tallies = Tallies(run, now)
    for result in results:
        if result.outcome:
            tallies.count(result.phase, result.step, result.outcome, result.reward)
        else:
            tallies.start(result)
    tallies.save()
    run.last_seq = max(run.last_seq, results[-1].seq)


def _attempt_of(run: Run, result: ResultLine, now: datetime) -> Attempt:
    identity = {name: getattr(result, name) for name in IDENTITY}
    return Attempt(
        id=row_id(run.id, *identity.values()),
        run_id=run.id,
        received_at=now,
        **identity,
        seq=result.seq,
        outcome=result.outcome,
        message=result.message,
        note=result.note,
        reward=_without_negative_zero(result.reward),
        duration_ms=_without_negative_zero(result.duration_ms),
        grading=result.grading and vars(result.grading),
        usage=result.usage and vars(result.usage),
    )


def _without_negative_zero(number: float | None) -> float | None:
    """COPY keeps the sign of -0.0 and an INSERT drops it. Evidence must be the same by either way."""
    return None if number is None else number + 0.0


def _note(attempt: Attempt, sentence: str) -> None:
    earlier = attempt.note or ""
    if sentence not in earlier:
        attempt.note = f"{earlier} {sentence}".strip()


# MERGED unstepped.py: Tells apart evaluations that have no step. They may be samples of one model, or the scores of
# MERGED several checkpoints.
# For a bound on the p-value. Samples of one model fall below it about twice in a thousand runs.
PASSES_DIFFER = 0.02
_SCORE = Case(
    When(outcome=Outcome.PASSED, then=1.0),
    When(outcome=Outcome.FAILED, then=0.0),
    When(outcome=Outcome.SCORED, then=F("reward")),
    output_field=FloatField(),
)


class EvaluationOrder:
    """Follows a batch's events in their order. The caller holds the run's lock, and saves its `trained_after`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # Evaluation events with no step, by the training that they came after.
        self._unstepped: dict[int, list[TaskEvent]] = defaultdict(list)
        self._disputed_steps: set[int | None] = set()

    def note(self, event: Event, *, is_new: bool) -> None:
        if is_new and _shows_training(event):
            self._run.trained_after = self._run.last_seq
        elif is_new and event.kind != "metric" and event.phase == Phase.EVALUATION and event.step is None:
            self._unstepped[self._run.trained_after].append(event)

    def note_rejected(self, event: TaskEvent) -> None:
        if isinstance(event, TaskCompleted) and event.phase == Phase.EVALUATION:
            self._disputed_steps.add(event.step)

    def save(self) -> None:
        """Call once the batch's attempts and tallies are stored. A recipe's manifest accounts for its results."""
        if self._run.kind == RunKind.MANAGED:
            return
        if self._unstepped:
            _keep_the_last(self._run, *self._unstepped.popitem())
        if self._disputed_steps:
            _mark_mixed(self._run, self._disputed_steps)


def _shows_training(event: Event) -> bool:
    if event.kind == "metric" and event.phase is None:
        return any(name == "loss" or name.startswith("train") for name in event.values)
    return event.phase == Phase.TRAINING


def _keep_the_last(run: Run, trained_after: int, since: Collection[TaskEvent]) -> None:
    """Starts the evaluation's figures afresh if a process scores a task again, and there was training in between.

    `since` are the batch's evaluation events that came after that training.
    """
    tally = run.phase_tallies.get(phase=Phase.EVALUATION)
    if trained_after <= tally.after_seq:
        return
    before = _unstepped(run).filter(seq__gt=tally.after_seq, seq__lte=trained_after).exclude(outcome=None)
    scored = before.filter(task_id__in={event.task_id for event in since}).values_list("task_id", "harness", "source")
    if {(event.task_id, event.harness, event.source) for event in since}.isdisjoint(scored):
        return
    rewarded = Q(reward__isnull=False) & ~Q(outcome=Outcome.ERROR)
    last = _unstepped(run).filter(seq__gt=trained_after)
    counts = last.aggregate(
        **{counter: Count("seq", filter=Q(outcome=outcome)) for outcome, counter in COUNTER_OF.items()},
        in_progress=Count("seq", filter=Q(outcome=None)),
        rewarded=Count("seq", filter=rewarded),
        reward_sum=Sum("reward", filter=rewarded, default=0.0),
    )
    earlier = tally.earlier_attempts + tally.attempts - sum(counts[counter] for counter in COUNTER_OF.values())
    PhaseTally.objects.filter(pk=tally.pk).update(**counts, earlier_attempts=earlier, after_seq=trained_after)


def _mark_mixed(run: Run, steps: Collection[int | None]) -> None:
    """Withdraws the evaluation's figures, if they are of one of these steps."""
    for tally in run.phase_tallies.filter(phase=Phase.EVALUATION):
        if tally.step in steps:
            PhaseTally.objects.filter(pk=tally.pk).update(mixed=True)


def check_unstepped(run: Run) -> None:
    """Withdraws the figures of a run that has ended, if its attempts with no step may not be the final model's."""
    tally = run.phase_tallies.filter(phase=Phase.EVALUATION, step=None, mixed=False).first()
    if tally and (_came_early(run) or (not tally.after_seq and _passes_differ(run))):
        _mark_mixed(run, {None})


def _came_early(run: Run) -> bool:
    """Attempts with no step count as the last, but here training went on, and a step was evaluated after them."""
    last = _unstepped(run).aggregate(seq=Max("seq", default=0))["seq"]
    return last <= run.trained_after and run.attempts.filter(phase=Phase.EVALUATION, seq__gt=last).exists()


def _passes_differ(run: Run) -> bool:
    """Whole passes over the tasks are not samples of one model if the last scores unlike the others, or if they
    outnumber the baseline's and nothing shows that training was over."""
    tasks = _by_task(_unstepped(run))
    repeated = tasks.filter(tries__gt=1).aggregate(
        tasks=Count("tries"), passes=Min("tries"), start=Min("first"), first_ends=Max("first"), last_begins=Min("last")
    )
    if 2 * repeated["tasks"] <= tasks.count() or repeated["first_ends"] > repeated["last_begins"]:
        return False
    is_last = Q(seq__gte=repeated["last_begins"])
    changes = tasks.annotate(change=Avg(_SCORE, filter=is_last) - Avg(_SCORE, filter=~is_last))
    differences = [row["change"] for row in changes.iterator() if row["change"]]
    baseline = _by_task(run.attempts.filter(phase=Phase.BASELINE)).aggregate(most=Max("tries"))["most"]
    outnumber = baseline and repeated["passes"] > baseline and not 0 < run.trained_after < repeated["start"]
    return bool(outnumber) or sign_flip_bound(differences) < PASSES_DIFFER


def _unstepped(run: Run) -> QuerySet[Attempt]:
    return run.attempts.filter(phase=Phase.EVALUATION, step=None)


def _by_task(attempts: QuerySet[Attempt]) -> QuerySet[Any, Any]:
    return attempts.values("task_id", "harness").annotate(tries=Count("seq"), first=Min("seq"), last=Max("seq"))
