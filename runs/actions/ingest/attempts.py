"""Stores task events as attempts and traces."""

from datetime import datetime
from types import SimpleNamespace
from typing import Any, cast
from uuid import UUID

from django.db.models import F
from django.utils import timezone

from runs.actions.ingest.rows import bulk_copy, copy_rows, row_id, upsert
from runs.actions.ingest.tallies import Tallies
from runs.evidence.record import ResultLine
from runs.models import Attempt, Run, Trace
from runs.protocol.events import (
    IDENTITY,
    REWARD_NOT_FINITE,
    TRACE_DROPPED,
    EventError,
    Grading,
    TaskCompleted,
    TaskEvent,
    identity_of,
)
from runs.protocol.manifest import reply_digest
from runs.protocol.parsing import agrees, fingerprint
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.results import AnyOf
from runs.queries.search import BLOCK

CHANGING = (
    *("outcome", "reward", "duration_ms", "message", "note", "grading", "usage", "reward_parts"),
    *("has_trace", "start_fingerprint", "completion_fingerprint"),
)
DISAGREES = (
    "This event disagrees with an earlier one for the same task, attempt and step. "
    "Repeated samples need distinct `attempt` numbers."
)
_MERGE = "ON CONFLICT (attempt_id) DO UPDATE SET content = old.content || EXCLUDED.content"
_NO_GRADING = Grading()
_BLANK = {field.attname: field.get_default() for field in Attempt._meta.fields}


class AttemptWriter:
    """Folds one batch's task events into attempts, traces and tallies. The caller holds the run's lock."""

    def __init__(self, run: Run, events: list[TaskEvent], now: datetime) -> None:
        self._run = run
        self._tallies = Tallies(run, now)
        self._blank = _BLANK | {"run_id": run.id, "received_at": now}
        self._ids = {identity: row_id(run.id, *identity) for identity in map(TaskEvent.identity, events)}
        self._stored = Attempt.objects.filter(AnyOf(F("id"), list(self._ids.values()))).in_bulk()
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

    def note(self, event: TaskEvent, sentence: str) -> None:
        key = self._ids[event.identity()]
        if attempt := self._new.get(key) or self._changed.get(key):
            _note(attempt, sentence)

    def save(self) -> None:
        if self._new:
            bulk_copy(Attempt, self._new.values())
        Attempt.objects.bulk_create(
            self._changed.values(), batch_size=1000, update_conflicts=True, unique_fields=["id"], update_fields=CHANGING
        )
        merged = [{"attempt_id": key, "content": self._traces.pop(key)} for key in self._had_trace & set(self._traces)]
        upsert(Trace, merged, _MERGE)
        if self._traces:
            copy_rows(Trace, ("attempt_id", "content"), self._traces.items())
        if stale := {(each.seq - 1) // BLOCK for each in self._changed.values()} - {self._run.last_seq // BLOCK}:
            self._run.search_blocks.filter(number__in=stale).delete()
        self._tallies.save()

    def _new_attempt(self, key: UUID, event: TaskEvent) -> Attempt:
        self._run.last_seq += 1
        identity = dict(zip(IDENTITY, event.identity(), strict=False))
        # Making a model takes longer than storing it, and COPY reads only the attributes.
        self._new[key] = cast(
            Attempt, SimpleNamespace(**self._blank | identity | {"id": key, "seq": self._run.last_seq})
        )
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
        attempt.reward_parts = event.reward_parts
        if event.reward is not None and attempt.reward is None:
            _note(attempt, REWARD_NOT_FINITE)
            self._run.not_finite = self._run.not_finite or "reward"

    def _grading(self, event: TaskCompleted) -> dict[str, Any] | None:
        """A comparison finds unchanged replies by hash. A managed run's rows must stay as its job hashed them."""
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
            tallies.count_parts(result)
        else:
            tallies.start(result)
    tallies.save()
    run.last_seq = max(run.last_seq, results[-1].seq)


def _attempt_of(run: Run, result: ResultLine, now: datetime) -> Attempt:
    identity = {name: getattr(result, name) for name in IDENTITY}
    return Attempt(
        id=row_id(run.id, *identity_of(result)),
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
        reward_parts=result.reward_parts,
    )


def _without_negative_zero(number: float | None) -> float | None:
    """COPY keeps the sign of -0.0 and an INSERT drops it. Evidence must be the same by either way."""
    return None if number is None else number + 0.0


def _note(attempt: Attempt, sentence: str) -> None:
    earlier = attempt.note or ""
    if sentence not in earlier:
        attempt.note = f"{earlier} {sentence}".strip()
