"""Row ids, and the two bulk writes that the ORM lacks: COPY, and an upsert that builds on the stored row."""

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any
from uuid import UUID

import msgspec
from django.db import connection, models
from psycopg.types.json import JsonbDumper


def row_id(run_id: UUID, *identity: object) -> UUID:
    """The same for the same identity, so that the primary key finds a repeat. Stored rows depend on it."""
    return UUID(bytes=hashlib.blake2b(json.dumps(identity).encode(), digest_size=16, key=run_id.bytes).digest())


def bulk_copy(model: type[models.Model], objects: Iterable[models.Model]) -> None:
    """A faster `bulk_create`, for objects that have their primary keys."""
    columns = [field.attname for field in model._meta.fields]
    copy_rows(model, columns, map(attrgetter(*columns), objects))


def copy_rows(model: type[models.Model], columns: Collection[str], rows: Iterable[Sequence[object]]) -> None:
    """A JSON column holds a dictionary or None. If the rows come from a generator, it must make no query."""
    with connection.cursor() as cursor, connection.wrap_database_errors:
        cursor.adapters.register_dumper(dict, _Jsonb)
        with cursor.copy(f"COPY {model._meta.db_table} ({_quoted(columns)}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)


def upsert(model: type[models.Model], rows: Collection[dict[str, Any]], on_conflict: str) -> None:
    """All rows have the same keys. In `on_conflict`, the row that is in the table already is called `old`."""
    if not rows:
        return
    table, columns = model._meta.db_table, _quoted(next(iter(rows)))
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} AS old ({columns}) "
            f"SELECT {columns} FROM jsonb_populate_recordset(NULL::{table}, %s) {on_conflict}",
            [json.dumps(list(rows), default=str)],
        )


class _Jsonb(JsonbDumper):
    def dump(self, obj: object) -> bytes:
        return msgspec.json.encode(obj)


def _quoted(columns: Collection[str]) -> str:
    return ", ".join(map(connection.ops.quote_name, columns))
