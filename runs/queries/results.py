"""A run's rows as evidence holds them, read a batch at a time."""

from collections.abc import Iterator
from typing import Any

from django.db.models import QuerySet

from runs.evidence.record import ResultLine
from runs.models import Attempt, Run
from runs.protocol.text import json_number
from runs.protocol.vocabulary import Phase
from runs.queries.batches import TRACE_BATCH, in_order

RESULT_COLUMNS = (
    *("seq", "phase", "task_id", "attempt", "step", "harness", "group", "source"),
    *("outcome", "reward", "duration_ms", "message", "note", "grading", "usage"),
)


def result_values(attempts: QuerySet[Attempt]) -> Iterator[dict[str, Any]]:
    for row in in_order(attempts, *RESULT_COLUMNS):
        # Rows that were sealed before this column existed must keep their bytes.
        if row["usage"] is None:
            del row["usage"]
        yield row


def results_of(run: Run, phase: Phase, task_ids: list[str] | None = None) -> Iterator[ResultLine]:
    attempts = run.attempts.filter(phase=phase)
    return map(
        ResultLine.model_validate,
        result_values(attempts if task_ids is None else attempts.filter(task_id__in=task_ids)),
    )


def trace_values(run: Run, phase: Phase) -> Iterator[dict[str, Any]]:
    attempts = run.attempts.filter(phase=phase, has_trace=True, trace__isnull=False)
    for row in in_order(attempts, "seq", "task_id", "trace__content", batch=TRACE_BATCH):
        yield {"seq": row["seq"], "task_id": row["task_id"], "trace": row["trace__content"]}


def metric_values(run: Run) -> Iterator[dict[str, Any]]:
    # Sorted here, because the database's order for text depends on its locale.
    for series in sorted(run.metric_series.all(), key=lambda series: (series.name, series.phase)):
        for point in in_order(series.points.all(), "seq", "step", "source", "value"):
            named = {"name": series.name, "phase": series.phase or None}
            yield named | {"step": point["step"], "source": point["source"], "value": json_number(point["value"])}
