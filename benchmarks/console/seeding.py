"""Runs made with SQL, as copies of one that went through the API, so that every column is as the console writes it."""

import uuid
from collections.abc import Sequence
from typing import Any

from psycopg import sql
from psycopg.types.json import Jsonb

from benchmarks.console.bench import Bench

_COLUMNS = "SELECT column_name FROM information_schema.columns WHERE table_name = %s AND is_generated = 'NEVER'"
_COPY = """
    INSERT INTO {table} ({columns})
    SELECT {copied}
    FROM {table} AS model, jsonb_array_elements(%s) AS change, jsonb_populate_record(model, change) AS copy
    WHERE model.{key} = %s
"""


def copy_runs(bench: Bench, model: str, changes: Sequence[dict[str, Any]]) -> list[str]:
    """The ids of one new run for each mapping of columns to JSON values. None has attempts, tallies or evidence."""
    rows = [{"id": str(uuid.uuid4()), **change} for change in changes]
    copy_row(bench, "runs_run", "id", model, rows)
    return [row["id"] for row in rows]


def copy_row(bench: Bench, table: str, key: str, model: str, changes: Sequence[dict[str, Any]]) -> None:
    """Copies the row whose `key` is `model`, once for each of the `changes`."""
    columns = [name for (name,) in bench.db.execute(_COLUMNS, [table])]
    query = sql.SQL(_COPY).format(
        table=sql.Identifier(table),
        key=sql.Identifier(key),
        columns=sql.SQL(", ").join(map(sql.Identifier, columns)),
        copied=sql.SQL(", ").join(sql.Identifier("copy", name) for name in columns),
    )
    bench.db.execute(query, [Jsonb(changes), model])
