from datetime import datetime

from runs.actions.ingest.rows import Row, insert_rows, row_id
from runs.actions.ingest.tallies import Tallies
from runs.models import Attempt, Run, Trace
from runs.protocol.events import (
    REWARD_NOT_FINITE,
    TRACE_DROPPED,
    EventError,
    Grading,
    TaskCompleted,
    TaskEvent,
    fingerprint,
)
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


class AttemptWriter:
    """Folds one batch's task events into attempts, traces and tallies. The caller holds the run's lock."""

    def __init__(self, run: Run, events: list[TaskEvent], now: datetime) -> None:
        self._run = run
        self._now = now
        self._tallies = Tallies(run, events, now)
        self._ids = {event.identity(): row_id(run.id, *event.identity()) for event in events}
        stored = Attempt.objects.filter(id__in=self._ids.values()).values()
        self._known: dict[str, Row] = {row["id"].hex: dict(row) for row in stored}
        self._changed: dict[str, Row] = {}
        self._traces: dict[str, Row] = {}

    def add(self, event: TaskEvent, *, oversized: bool) -> bool:
        """False for a duplicate. Raises EventError for a repeat that disagrees."""
        key = self._ids[event.identity()]
        row = self._known.get(key) or self._new_row(key, event)
        column = "completion_fingerprint" if isinstance(event, TaskCompleted) else "start_fingerprint"
        if earlier := row.get(column):
            self._run.events_repeated += 1
            if earlier != fingerprint(event):
                raise EventError(DISAGREES)
            return False
        if isinstance(event, TaskCompleted):
            self._complete(row, event)
        elif not row.get("outcome"):
            self._tallies.start(event)
            row["message"] = event.message
        row[column] = fingerprint(event)
        self._keep_trace(key, row, event, oversized=oversized)
        self._changed[key] = row
        return True

    def save(self) -> None:
        updates = ", ".join(f"{column} = EXCLUDED.{column}" for column in CHANGING)
        insert_rows(Attempt, self._changed.values(), f"ON CONFLICT (id) DO UPDATE SET {updates}")
        merge = "ON CONFLICT (attempt_id) DO UPDATE SET content = old.content || EXCLUDED.content"
        insert_rows(Trace, self._traces.values(), merge)
        self._tallies.save()

    def _new_row(self, key: str, event: TaskEvent) -> Row:
        self._run.last_seq += 1
        row = {"id": key, "run_id": self._run.id, "seq": self._run.last_seq, "received_at": self._now}
        self._known[key] = row | dict(zip(IDENTITY, event.identity(), strict=True)) | {"has_trace": False}
        return self._known[key]

    def _complete(self, row: Row, event: TaskCompleted) -> None:
        self._tallies.complete(event, was_started=bool(row.get("start_fingerprint")))
        row.update(outcome=event.outcome, reward=event.finite_reward, duration_ms=event.duration_ms)
        row["message"] = event.message or row.get("message")
        row["grading"] = self._grading(event)
        row["usage"] = event.usage and event.usage.model_dump()
        if event.reward is not None and event.finite_reward is None:
            _note(row, REWARD_NOT_FINITE)
            self._run.not_finite = self._run.not_finite or "reward"

    def _grading(self, event: TaskCompleted) -> Row | None:
        """A comparison tells unchanged replies by their hashes. A recipe's rows must stay as its job digested them."""
        if event.output is None or event.phase == Phase.TRAINING or self._run.kind == RunKind.MANAGED:
            return event.grading.model_dump() if event.grading else None
        grading = event.grading or Grading()
        return grading.model_dump() | {"reply_sha256": grading.reply_sha256 or reply_digest(event.output)}

    def _keep_trace(self, key: str, row: Row, event: TaskEvent, *, oversized: bool) -> None:
        # First, because a very long line has lost its large fields before it gets here.
        if oversized:
            _note(row, TRACE_DROPPED)
            return
        if not (trace := event.trace()):
            return
        row["has_trace"] = True
        self._traces.setdefault(key, {"attempt_id": key, "content": {}})["content"].update(trace)


def _note(row: Row, sentence: str) -> None:
    earlier = row.get("note") or ""
    if sentence not in earlier:
        row["note"] = f"{earlier} {sentence}".strip()
