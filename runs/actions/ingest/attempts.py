from collections import Counter
from contextlib import ExitStack
from datetime import datetime
from functools import cached_property
from operator import attrgetter, itemgetter

from django.utils import timezone

from runs.actions.ingest.rows import Row, RowWriter, copy_rows, insert_rows, open_json_copy, row_key, stored_rows
from runs.actions.ingest.tallies import Tallies
from runs.evidence.record import ResultLine
from runs.models import Attempt, Run, Trace
from runs.protocol.events import (
    REWARD_NOT_FINITE,
    TRACE_DROPPED,
    EventError,
    Grading,
    TaskCompleted,
    TaskEvent,
)
from runs.protocol.fingerprints import agrees, fingerprint
from runs.protocol.results import reply_digest
from runs.protocol.vocabulary import Phase, RunKind

IDENTITY = ("phase", "task_id", "attempt", "step", "harness", "group", "source")
CHANGING = (
    *("outcome", "reward", "duration_ms", "message", "note", "grading", "usage"),
    *("has_trace", "start_fingerprint", "completion_fingerprint"),
)
DISAGREES = (
    "This event disagrees with an earlier one for the same task, attempt and step. "
    "Repeated samples need distinct `attempt` numbers."
)
_COLUMNS = tuple(str(field.column) for field in Attempt._meta.fields)
_CHANGE = "ON CONFLICT (id) DO UPDATE SET " + ", ".join(f"{column} = EXCLUDED.{column}" for column in CHANGING)
_MERGE = "ON CONFLICT (attempt_id) DO UPDATE SET content = old.content || EXCLUDED.content"
_TRACE_COLUMNS = ("attempt_id", "content")
_NO_GRADING = Grading()
_COPIED_COLUMNS = (
    *("id", "run_id", "received_at", "has_trace", *IDENTITY),
    *("seq", "outcome", "message", "note", "reward", "duration_ms", "grading", "usage"),
)
_identity = attrgetter(*IDENTITY)


class AttemptWriter:
    """Folds one batch's task events into attempts, traces and tallies. The caller holds the run's lock."""

    def __init__(self, run: Run, events: list[TaskEvent], now: datetime) -> None:
        self._run = run
        self._tallies = Tallies(run, now)
        self._blank = dict.fromkeys(_COLUMNS) | {"run_id": run.id.bytes, "has_trace": False, "received_at": now}
        self._events_of = Counter(event.identity() for event in events)
        self._ids = {identity: row_key(run.id, *identity) for identity in self._events_of}
        self._stored = stored_rows(Attempt, self._ids.values())
        self._traced = {key for key, row in self._stored.items() if row["has_trace"]}
        self._changed: dict[bytes, Row] = {}
        self._new: dict[bytes, Row] = {}
        self._traces: dict[bytes, Row] = {}
        # Leave it before `save`, and make no query inside it: `add` may have begun a COPY.
        self.adding = ExitStack()

    def add(self, event: TaskEvent, *, oversized: bool) -> bool:
        """False for a duplicate. Raises EventError for a repeat that disagrees."""
        identity = event.identity()
        key = self._ids[identity]
        row = self._stored.get(key) or self._new.get(key) or self._new_row(key, identity)
        column = "completion_fingerprint" if isinstance(event, TaskCompleted) else "start_fingerprint"
        if earlier := row[column]:
            self._run.events_repeated += 1
            if not agrees(event, earlier):
                raise EventError(DISAGREES)
            return False
        if isinstance(event, TaskCompleted):
            self._complete(row, event)
        else:
            self._start(row, event)
        row[column] = fingerprint(event)
        self._keep_trace(key, row, event, oversized=oversized)
        if key in self._stored:
            self._changed[key] = row
        return True

    def save(self) -> None:
        added_to = self._traced & self._traces.keys()
        merged = [{"attempt_id": key.hex(), "content": self._traces.pop(key)} for key in added_to]
        if self._new:
            copy_rows(Attempt, _COLUMNS, map(itemgetter(*_COLUMNS), self._new.values()))
        if self._traces:
            copy_rows(Trace, _TRACE_COLUMNS, self._traces.items())
        insert_rows(Attempt, self._changed.values(), _CHANGE)
        insert_rows(Trace, merged, _MERGE)
        self._tallies.save()

    def _new_row(self, key: bytes, identity: tuple[object, ...]) -> Row:
        self._run.last_seq += 1
        row = self._new[key] = self._blank.copy()
        row.update(zip(IDENTITY, identity, strict=True), id=key, seq=self._run.last_seq)
        return row

    def _start(self, row: Row, event: TaskEvent) -> None:
        if not row["outcome"]:
            self._tallies.start(event)
        row["message"] = row["message"] or event.message

    def _complete(self, row: Row, event: TaskCompleted) -> None:
        self._tallies.complete(event, was_started=bool(row["start_fingerprint"]))
        row.update(outcome=event.outcome, reward=event.finite_reward)
        row["duration_ms"] = None if event.duration_ms is None else event.duration_ms + 0.0
        row["message"] = event.message or row["message"]
        row["grading"] = self._grading(event)
        row["usage"] = event.usage and vars(event.usage)
        if event.reward is not None and row["reward"] is None:
            _note(row, REWARD_NOT_FINITE)
            self._run.not_finite = self._run.not_finite or "reward"

    def _grading(self, event: TaskCompleted) -> Row | None:
        """A comparison tells unchanged replies by their hashes. A recipe's rows must stay as its job digested them."""
        if event.output is None or event.phase == Phase.TRAINING or self._run.kind == RunKind.MANAGED:
            return vars(event.grading) if event.grading else None
        grading = event.grading or _NO_GRADING
        return vars(grading) | {"reply_sha256": grading.reply_sha256 or reply_digest(event.output)}

    def _keep_trace(self, key: bytes, row: Row, event: TaskEvent, *, oversized: bool) -> None:
        # First, because a very long line has lost its large fields before it gets here.
        if oversized:
            _note(row, TRACE_DROPPED)
            return
        if not (trace := event.trace()):
            return
        row["has_trace"] = True
        if self._events_of[event.identity()] == 1 and key not in self._traced:
            self._send_trace((key, trace))
        else:
            self._traces.setdefault(key, {}).update(trace)

    @cached_property
    def _send_trace(self) -> RowWriter:
        """Traces are most of Postgres's work, so those that are whole go ahead. Their key is checked at the commit."""
        return self.adding.enter_context(open_json_copy(Trace, _TRACE_COLUMNS))


def copy_results(run: Run, results: list[ResultLine]) -> None:
    """Adds attempts that another run stored. The caller saves the run's `last_seq`."""
    now = timezone.now()
    copy_rows(Attempt, _COPIED_COLUMNS, (_stored(run, result, now) for result in results))
    tallies = Tallies(run, now)
    for result in results:
        if result.outcome:
            tallies.count(result.phase, result.step, result.outcome, result.reward)
        else:
            tallies.start(result)
    tallies.save()
    run.last_seq = max(run.last_seq, results[-1].seq)


def _stored(run: Run, result: ResultLine, now: datetime) -> tuple[object, ...]:
    identity = _identity(result)
    return (
        *(row_key(run.id, *identity), run.id.bytes, now, False, *identity),
        *(result.seq, result.outcome, result.message, result.note),
        *(None if number is None else number + 0.0 for number in (result.reward, result.duration_ms)),
        *(part and vars(part) for part in (result.grading, result.usage)),
    )


def _note(row: Row, sentence: str) -> None:
    earlier = row["note"] or ""
    if sentence not in earlier:
        row["note"] = f"{earlier} {sentence}".strip()
