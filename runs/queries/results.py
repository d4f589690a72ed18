"""Reads any number of a run's rows, for evidence and exports.

Each batch is a query of its own, so a slow download holds no cursor open.
"""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from django.db import connection, transaction
from django.db.models import Expression, Lookup, OuterRef, QuerySet, Subquery

from runs.evidence.bundle.layout import in_blocks
from runs.evidence.record import ResultLine
from runs.models import Attempt, Run, Trace
from runs.protocol.text import json_number
from runs.protocol.vocabulary import Phase

BATCH = 1000
# A trace can be two megabytes.
TRACE_BATCH = 50

RESULT_COLUMNS = (
    *("seq", "phase", "task_id", "attempt", "step", "harness", "group", "source"),
    *("outcome", "reward", "duration_ms", "message", "note", "grading", "usage", "environment", "reward_parts"),
)

_CSV_COLUMNS = (
    *("phase", "task_id", "attempt", "step", "harness", "group", "source", "outcome", "reward", "duration_ms"),
    *("task", "expected", "answer", "truncated", "reason", "message", "note", "seq", "environment"),
)
_FORMULA_STARTS = ("=", "+", "-", "@")


class AnyOf(Lookup):
    """As `__in`, with the values in one array, which Django need not prepare one by one."""

    prepare_rhs = False

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        column, params = self.process_lhs(compiler, connection)
        return f"{column} = ANY(%s)", [*params, self.rhs]


def trace_value(value: str | Expression) -> Subquery:
    """Of each attempt's trace. For a join or an EXISTS, Postgres may choose to read the traces of every run."""
    return Subquery(Trace.objects.filter(attempt=OuterRef("pk")).values_list(value))


def in_order(rows: QuerySet[Any], *columns: str, batch: int = BATCH) -> Iterator[dict[str, Any]]:
    for found in batches(rows, *columns, size=batch):
        yield from (dict(zip(columns, row, strict=True)) for row in found)


def batches(rows: QuerySet[Any], *columns: str, size: int = BATCH) -> Iterator[list[tuple[Any, ...]]]:
    """`seq` must be among the columns."""
    ordered, seq_at, last = rows.order_by("seq").values_list(*columns), columns.index("seq"), -1
    while True:
        with nullcontext() if last < 0 else _without_sorting():
            found = list(ordered.filter(seq__gt=last)[:size])
        if found:
            yield found
        if len(found) < size:
            return
        last = found[-1][seq_at]


@contextmanager
def _without_sorting() -> Iterator[None]:
    """Where Postgres expects few rows, it finds and sorts all that are left, and would do so again for each batch.

    It expects few after any join to traces, and of a new run or series. A full batch has shown that there are many.
    """
    with transaction.atomic(), connection.cursor() as cursor:
        # Such a plan can look costly enough to be worth compiling, or sharing among processes, which it is not.
        cursor.execute(
            "SET LOCAL enable_sort = off; SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0"
        )
        yield
        # Otherwise the settings would last to the end of the caller's transaction.
        transaction.set_rollback(True)


def result_values(attempts: QuerySet[Attempt], *, traces: bool = False) -> Iterator[dict[str, Any]]:
    traced = in_order(attempts.annotate(content=trace_value("content")), *RESULT_COLUMNS, "content", batch=TRACE_BATCH)
    for row in traced if traces else in_order(attempts, *RESULT_COLUMNS):
        if traces:
            row["trace"] = row.pop("content")
        # Rows that were sealed before these columns existed must keep their bytes.
        for later in ("usage", "environment", "reward_parts"):
            if row[later] is None:
                del row[later]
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
        for point in in_order(series.points.all(), "seq", "step", "source", "value", "wall_time"):
            named: dict[str, Any] = {"name": series.name, "phase": series.phase or None}
            # Points that were sealed before they had times must keep their bytes.
            named |= {"wall_time": point["wall_time"]} if point["wall_time"] else {}
            yield named | {"step": point["step"], "source": point["source"], "value": json_number(point["value"])}


def csv_blocks(attempts: Iterable[dict[str, Any]], *more_columns: str) -> Iterator[bytes]:
    """Text stays text in a spreadsheet, and numbers stay numbers."""
    return in_blocks(_csv_lines(attempts, (*_CSV_COLUMNS, *more_columns)))


def _csv_lines(attempts: Iterable[dict[str, Any]], columns: tuple[str, ...]) -> Iterator[bytes]:
    yield ",".join(columns).encode() + b"\r\n"
    for attempt in attempts:
        values, line = (attempt["grading"] or {}) | attempt, io.StringIO()
        # Quoting all text keeps it in one cell where the spreadsheet splits at semicolons or tabs too.
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(_cell(values.get(name)) for name in columns)
        yield line.getvalue().encode()


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    # Spreadsheets skip leading spaces, and some take a full-width sign for the plain one.
    start = unicodedata.normalize("NFKC", value.lstrip()[:1])
    return f"'{value}" if start.startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r", "\n")) else value
