"""Fills an imported run's tables from its bundle, a batch at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from django.db.models import Count

from runs.actions.evidence.sealing import tell_planner_of
from runs.actions.ingest.attempts import copy_results
from runs.actions.ingest.metrics import store_metrics
from runs.actions.ingest.rows import bulk_copy
from runs.evidence.bundle import layout
from runs.evidence.bundle.reader import Bundle
from runs.evidence.bundle.verify import InvalidFile, lines_of, results_in
from runs.evidence.record import MetricLine, Record, TraceLine
from runs.models import Run, Trace
from runs.protocol.events import Metric
from runs.protocol.vocabulary import Phase

T = TypeVar("T")


def load_rows(run: Run, bundle: Bundle, record: Record) -> None:
    for phase in Phase:
        for results in _batches(results_in(bundle, record, phase), 1000):
            copy_results(run, results)
        _require_distinct(run, phase)
    tell_planner_of(run)
    if record.checkpoints_mixed:
        run.phase_tallies.filter(phase=Phase.EVALUATION).update(mixed=True)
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


def _load_traces(run: Run, phase: Phase, traces: list[TraceLine]) -> None:
    attempts = run.attempts.filter(phase=phase, seq__in=[trace.seq for trace in traces])
    ids = dict(attempts.values_list("seq", "id"))
    if len(ids) != len(traces):
        raise InvalidFile(layout.TRACES[phase], "has a trace that belongs to no attempt")
    bulk_copy(Trace, [Trace(attempt_id=ids[trace.seq], content=trace.trace) for trace in traces])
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
