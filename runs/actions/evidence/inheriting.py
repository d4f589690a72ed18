"""A resumed program may have no untrained model left to score, so its run keeps the baseline of the one it resumes."""

from collections.abc import Iterator
from itertools import islice

from django.db import transaction

from runs.actions.ingest.attempts import copy_results
from runs.actions.ingest.lock import lock_run
from runs.evidence.bundle import layout
from runs.evidence.record import ResultLine
from runs.models import Run, Trace
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.batches import TRACE_BATCH
from runs.queries.lineage import ancestors
from runs.queries.results import results_of
from runs.queries.sealed import Sealed

_INHERITED = "Kept from the resumed run"


def inherit_baseline(run: Run) -> None:
    """Copies the attempts that the run did not make again, so that its evidence is whole by itself."""
    if run.kind != RunKind.CUSTOM or run.parent_id is None:
        return
    with transaction.atomic():
        run = lock_run(run.id)
        if hasattr(run, "evidence") or run.deleted_at:
            return
        for ancestor in reversed(ancestors(run)):
            if not _is_as_sealed(ancestor):
                break
            lacking, last_seq = _lacking(run, ancestor), run.last_seq
            while results := list(islice(lacking, TRACE_BATCH)):
                _copy(run, ancestor, results)
            # Any of the results that it lost may have been of this baseline.
            run.results_lost += ancestor.results_lost if run.last_seq > last_seq else 0
        run.save(update_fields=["last_seq", "results_lost"])


def _is_as_sealed(ancestor: Run) -> bool:
    """Or a new signature would vouch for damaged rows."""
    if not hasattr(ancestor, "evidence"):
        return True
    sealed, path = Sealed(ancestor), layout.RESULTS[Phase.BASELINE]
    return sealed.read(path) == sealed.subjects.get(path)


def _lacking(run: Run, ancestor: Run) -> Iterator[ResultLine]:
    made = set(run.attempts.filter(phase=Phase.BASELINE).values_list("task_id", "harness", "attempt"))
    return (row for row in results_of(ancestor, Phase.BASELINE) if (row.task_id, row.harness, row.attempt) not in made)


def _copy(run: Run, ancestor: Run, results: list[ResultLine]) -> None:
    places = {row.seq: seq for seq, row in enumerate(results, run.last_seq + 1)}
    for row in results:
        row.seq = places[row.seq]
        if _INHERITED not in (row.note or ""):
            row.note = f"{row.note or ''} {_INHERITED} {ancestor.id}.".lstrip()
    copy_results(run, results)
    traces = Trace.objects.filter(attempt__run=ancestor, attempt__seq__in=places)
    contents = {places[seq]: content for seq, content in traces.values_list("attempt__seq", "content")}
    traced = run.attempts.filter(seq__in=contents)
    Trace.objects.bulk_create(Trace(attempt=attempt, content=contents[attempt.seq]) for attempt in traced)
    traced.update(has_trace=True)
