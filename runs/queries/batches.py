"""Reads any number of rows by `seq`. Each batch is a query of its own, so a slow download holds no cursor open."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from django.db import connection, transaction
from django.db.models import QuerySet

BATCH = 1000
# A trace can be two megabytes.
TRACE_BATCH = 50


def in_order(rows: QuerySet[Any], *columns: str, batch: int = BATCH) -> Iterator[dict[str, Any]]:
    for found in batches(rows, *columns, size=batch):
        yield from (dict(zip(columns, row, strict=True)) for row in found)


def batches(rows: QuerySet[Any], *columns: str, size: int = BATCH) -> Iterator[list[tuple[Any, ...]]]:
    """`seq` must be among the columns."""
    ordered, seq_at, last = rows.order_by("seq").values_list(*columns), columns.index("seq"), -1
    while True:
        with nullcontext() if last < 0 else _along_an_index():
            found = list(ordered.filter(seq__gt=last)[:size])
        if found:
            yield found
        if len(found) < size:
            return
        last = found[-1][seq_at]


@contextmanager
def _along_an_index() -> Iterator[None]:
    """Where Postgres expects few rows, it finds and sorts all that are left, and would do so again for each batch.

    It expects few after any join to traces, and of a new run or series. A full batch has shown that there are many.
    """
    with transaction.atomic(), connection.cursor() as cursor:
        # Such a plan can look costly enough to be worth compiling, or sharing among processes, which it is not.
        cursor.execute(
            "SET LOCAL enable_sort = off; SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0"
        )
        yield
        # Or the settings would last to the end of the caller's transaction.
        transaction.set_rollback(True)
