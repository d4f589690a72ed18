"""Fills an imported run's tables from its bundle, a batch at a time."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from operator import attrgetter
from typing import TypeVar

from django.db.models import Count
from django.utils import timezone

from runs.actions.evidence.sealing import tell_planner_of
from runs.actions.ingest.attempts import IDENTITY
from runs.actions.ingest.metrics import store_metrics
from runs.actions.ingest.rows import copy_rows, insert_rows, row_key
from runs.actions.ingest.tallies import Tallies
from runs.evidence.bundle import layout
from runs.evidence.bundle.reader import Bundle
from runs.evidence.bundle.verify import InvalidFile, lines_of, results_in
from runs.evidence.record import MetricLine, Record, ResultLine, TraceLine
from runs.models import Attempt, Run, Trace
from runs.protocol.events import Metric
from runs.protocol.vocabulary import Phase

T = TypeVar("T")
_COLUMNS = (
    *("id", "run_id", "received_at", "has_trace", *IDENTITY),
    *("seq", "outcome", "message", "note", "reward", "duration_ms", "grading", "usage"),
)
_identity = attrgetter(*IDENTITY)


def load_rows(run: Run, bundle: Bundle, record: Record) -> None:
    for phase in Phase:
        for results in _batches(results_in(bundle, record, phase), 1000):
            _load_results(run, results)
        _require_distinct(run, phase)
    tell_planner_of(run)
    for phase in Phase:
        if (path := layout.TRACES[phase]) in bundle.sizes:
            for traces in _batches(lines_of(bundle, path, TraceLine), 50):
                _load_traces(run, phase, traces)
    for points in _batches(enumerate(lines_of(bundle, layout.METRICS, MetricLine)), 1000):
        _load_metrics(run, points)
    run.save(update_fields=["last_seq", "not_finite"])


def _batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    source = iter(items)
    return iter(lambda: list(islice(source, size)), [])


def _require_distinct(run: Run, phase: Phase) -> None:
    """Once for each phase. Postgres knows nothing of this run yet, and might read all of it for each batch."""
    counts = run.attempts.aggregate(rows=Count("seq"), places=Count("seq", distinct=True))
    if counts["rows"] != counts["places"]:
        raise InvalidFile(layout.RESULTS[phase], "repeats the seq of an attempt in another phase")


def _load_results(run: Run, results: list[ResultLine]) -> None:
    now = timezone.now()
    copy_rows(Attempt, _COLUMNS, (_stored(run, result, now) for result in results))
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


def _load_traces(run: Run, phase: Phase, traces: list[TraceLine]) -> None:
    attempts = run.attempts.filter(phase=phase, seq__in=[trace.seq for trace in traces])
    ids = dict(attempts.values_list("seq", "id"))
    if len(ids) != len(traces):
        raise InvalidFile(layout.TRACES[phase], "has a trace that belongs to no attempt")
    insert_rows(Trace, [{"attempt_id": ids[trace.seq], "content": trace.trace} for trace in traces])
    attempts.update(has_trace=True)


def _load_metrics(run: Run, points: list[tuple[int, MetricLine]]) -> None:
    # Each gets an id of its own, or two equal points would be taken for one event sent twice.
    events = [
        Metric(
            kind="metric",
            values={point.name: point.value},
            event_id=str(line),
            **point.model_dump(include={"step", "phase", "source"}),
        )
        for line, point in points
    ]
    store_metrics(run, events)
