"""Stores one batch of a run's events, under the run's lock."""

import json
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypedDict
from uuid import UUID

from django.db import transaction
from django.utils import timezone

from heldout.protocol import MAX_EVENT_BYTES, SYSTEM_SOURCE
from runs.actions.ingest.attempts import AttemptWriter
from runs.actions.ingest.media import MediaWriter
from runs.actions.ingest.metrics import store_metrics, store_system_metrics
from runs.actions.ingest.unstepped import EvaluationOrder
from runs.actions.locks import lock_open_run, require_open
from runs.models import Rejection, Run
from runs.protocol.events import Event, EventError, MediaEvent, TaskEvent
from runs.protocol.parsing import may_be_held_out_result, parse_event
from runs.protocol.text import storable_text
from runs.protocol.vocabulary import HELD_OUT_PHASES

KEPT_REJECTIONS = 1000
EXCERPT_CHARACTERS = 300
_COLUMNS = [
    *("events_accepted", "events_duplicate", "events_rejected", "events_repeated", "results_lost", "batch_refused"),
    *("last_seq", "trained_after", "not_finite", "last_heard_at"),
]
# By index in the batch.
Parsed = dict[int, Event | MediaEvent]


class Rejected(TypedDict):
    index: int
    error: str


@dataclass
class IngestReport:
    accepted: int = 0
    duplicates: int = 0
    rejected: list[Rejected] = field(default_factory=list)


def ingest(run_id: UUID | str, items: Sequence[object]) -> IngestReport:
    """Store a batch of events, each the bytes of its JSON or already decoded. A bad event does not fail the batch.

    An `EventError` among the items is counted as a rejection with that cause.
    """
    report = IngestReport()
    events = _parse(items, report)
    with transaction.atomic():
        _add(lock_open_run(run_id), events, items, report)
    return report


def ingest_locked(run: Run, items: Sequence[object], also_save: Sequence[str] = ()) -> IngestReport:
    """For a caller that has the run from `lock_run`, and has changed its columns in `also_save`."""
    report = IngestReport()
    _add(require_open(run), _parse(items, report), items, report, also_save)
    return report


def _add(
    run: Run, events: Parsed, items: Sequence[object], report: IngestReport, also_save: Sequence[str] = ()
) -> None:
    system = {index: each for index, each in events.items() if each.kind == "metric" and each.source == SYSTEM_SOURCE}
    if system:
        store_system_metrics(run, list(system.values()), timezone.now().timestamp())
        events = {index: event for index, event in events.items() if index not in system}
    if not system or len(system) < len(items):
        _store(run, events, items, report)
    report.rejected.sort(key=lambda rejected: rejected["index"])
    _keep_rejections(run, items, report)
    run.events_accepted += report.accepted
    run.events_duplicate += report.duplicates
    run.events_rejected += len(report.rejected)
    run.results_lost += sum(
        _is_lost_result(items[each["index"]], events.get(each["index"])) for each in report.rejected
    )
    run.save(update_fields=[*_COLUMNS, *also_save])


def _parse(items: Sequence[object], report: IngestReport) -> Parsed:
    events = {}
    for index, item in enumerate(items):
        try:
            if isinstance(item, EventError):
                raise item
            events[index] = parse_event(item)
        except EventError as error:
            report.rejected.append({"index": index, "error": storable_text(str(error))})
    return events


def _store(run: Run, events: Parsed, items: Sequence[object], report: IngestReport) -> None:
    run.last_heard_at = now = timezone.now()
    metrics = [event for event in events.values() if event.kind == "metric"]
    report.accepted = store_metrics(run, metrics, round(now.timestamp(), 3))
    report.duplicates = len(metrics) - report.accepted
    has_new_metrics = report.accepted > 0
    tasks: list[TaskEvent] = [event for event in events.values() if isinstance(event, TaskEvent)]
    media = MediaWriter(run)
    attempts, order = AttemptWriter(run, tasks, now) if tasks else None, EvaluationOrder(run)
    for index, event in events.items():
        if event.kind == "media":
            continue
        if event.kind == "metric" or attempts is None:
            order.note(event, is_new=has_new_metrics)
            continue
        if media.detach(event, line := _encoded(items[index])):
            line = _encoded(event.trace())
        try:
            is_new = attempts.add(event, oversized=len(line) > MAX_EVENT_BYTES)
        except EventError as error:
            report.rejected.append({"index": index, "error": str(error)})
            order.note_rejected(event)
        else:
            report.accepted += is_new
            report.duplicates += not is_new
            order.note(event, is_new=is_new)
            if run.batch_refused and is_new and is_held_out_result(event):
                run.batch_refused = False
    _store_media(media, attempts, events, report)
    if attempts:
        attempts.save()
        order.save()


def _store_media(media: MediaWriter, attempts: AttemptWriter | None, events: Parsed, report: IngestReport) -> None:
    chunks = {index: event for index, event in events.items() if event.kind == "media"}
    refused = media.save(chunks)
    report.accepted += len(chunks) - len(refused)
    report.rejected += [{"index": index, "error": cause} for index, cause in refused.items()]
    if attempts:
        for event, sentence in media.losses():
            attempts.note(event, sentence)


def is_held_out_result(event: Event | MediaEvent) -> bool:
    return event.kind == "task_completed" and event.phase in HELD_OUT_PHASES


def _is_lost_result(item: object, event: Event | MediaEvent | None) -> bool:
    if event:
        return is_held_out_result(event)
    line = _line_of(item)
    return line is None or may_be_held_out_result(line)


def _keep_rejections(run: Run, items: Sequence[object], report: IngestReport) -> None:
    if kept := report.rejected[: max(KEPT_REJECTIONS - run.events_rejected, 0)]:
        Rejection.objects.bulk_create(
            Rejection(run=run, error=rejected["error"], excerpt=_excerpt(items[rejected["index"]])) for rejected in kept
        )


def _encoded(item: object) -> bytes:
    return item if isinstance(item, bytes) else json.dumps(item, ensure_ascii=False).encode(errors="replace")


def _line_of(item: object) -> bytes | None:
    try:
        return item.line if isinstance(item, EventError) else _encoded(item)
    except RecursionError:
        return reprlib.repr(item).encode(errors="replace")


def _excerpt(item: object) -> str:
    return storable_text((_line_of(item) or b"")[:EXCERPT_CHARACTERS].decode(errors="replace"))
