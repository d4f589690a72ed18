"""Bulk writes as one statement over one JSON parameter: about three times as fast as `bulk_create`."""

import hashlib
import json
from collections.abc import Collection
from typing import Any
from uuid import UUID

from django.db import connection, models

Row = dict[str, Any]


def row_id(run_id: UUID, *identity: object) -> str:
    """The same for the same identity, so that the primary key finds a repeat."""
    return hashlib.blake2b(json.dumps(identity).encode(), digest_size=16, key=run_id.bytes).hexdigest()


def insert_rows(model: type[models.Model], rows: Collection[Row], on_conflict: str = "") -> None:
    if not rows:
        return
    table = model._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} AS old SELECT * FROM jsonb_populate_recordset(NULL::{table}, %s) {on_conflict}",
            [json.dumps(list(rows), default=_as_text)],
        )


def update_rows(model: type[models.Model], rows: Collection[Row], columns: Collection[str]) -> None:
    """Each row has an `id` and the columns."""
    if not rows:
        return
    table, changes = model._meta.db_table, ", ".join(f"{column} = new.{column}" for column in columns)
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {table} AS old SET {changes} FROM jsonb_populate_recordset(NULL::{table}, %s) AS new "
            "WHERE old.id = new.id",
            [json.dumps(list(rows), default=_as_text)],
        )


def _as_text(value: object) -> str:
    return "\\x" + value.hex() if isinstance(value, bytes) else str(value)
