"""Bulk reads and writes as plain SQL, since building a query in the ORM costs more than running it."""

import hashlib
import json
import struct
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any
from uuid import UUID

import msgspec
from django.db import connection, models
from psycopg import postgres, pq
from psycopg.adapt import Dumper

Row = dict[str, Any]
_DOUBLE = struct.Struct("!d").pack


def row_id(run_id: UUID, *identity: object) -> str:
    """The same for the same identity, so that the primary key finds a repeat."""
    return hashlib.blake2b(json.dumps(identity).encode(), digest_size=16, key=run_id.bytes).hexdigest()


def stored_rows(model: type[models.Model], ids: Collection[str]) -> dict[str, Row]:
    """Those of the ids that are in the table, each with its row."""
    if not ids:
        return {}
    fields = model._meta.fields
    columns = [str(field.column) for field in fields]
    # Django leaves jsonb as text, which would be stored again as a string.
    selected = ", ".join(f'"{field.column}"' + "::json" * isinstance(field, models.JSONField) for field in fields)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {selected} FROM {model._meta.db_table} WHERE id = ANY(%s)", [f"{{{','.join(ids)}}}"])
        rows = [dict(zip(columns, values, strict=True)) for values in cursor.fetchall()]
    return {row["id"].hex: row for row in rows}


def copy_rows(model: type[models.Model], columns: tuple[str, ...], rows: Iterable[Sequence[Any]]) -> None:
    """The fastest way to add rows that are known to be new. A UUID is given as hex, and JSON must be `storable`."""
    statement, types = _copying(model, columns)
    with connection.cursor() as cursor, connection.wrap_database_errors:
        for dumper in (_HexUuid, _UnsignedZero, _StorableJson):
            cursor.adapters.register_dumper(None, dumper)
        with cursor.copy(statement) as copy:
            copy.set_types(types)
            for row in rows:
                copy.write_row(row)


def insert_rows(model: type[models.Model], rows: Collection[Row], on_conflict: str = "") -> None:
    """All rows have the same keys. In `on_conflict`, the row that is in the table already is called `old`."""
    if not rows:
        return
    table, columns = model._meta.db_table, _quoted(next(iter(rows)))
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} AS old ({columns}) "
            f"SELECT {columns} FROM jsonb_populate_recordset(NULL::{table}, %s) {on_conflict}",
            [json.dumps(list(rows), default=_as_text)],
        )


class _HexUuid(Dumper):
    format = pq.Format.BINARY
    oid = postgres.types["uuid"].oid

    def dump(self, value: str) -> bytes:
        return bytes.fromhex(value)


class _UnsignedZero(Dumper):
    """JSON, by which rows are changed and imported, has no -0 in Postgres. Evidence must not depend on the way."""

    format = pq.Format.BINARY
    oid = postgres.types["float8"].oid

    def dump(self, value: float) -> bytes:
        return _DOUBLE(value + 0.0)


class _StorableJson(Dumper):
    format = pq.Format.BINARY
    oid = postgres.types["jsonb"].oid

    def dump(self, value: object) -> bytes:
        # The first byte is the version of jsonb's binary format.
        return b"\x01" + msgspec.json.encode(value)


@cache
def _copying(model: type[models.Model], columns: tuple[str, ...]) -> tuple[str, list[str]]:
    types = {field.column: str(field.db_type(connection)).partition("(")[0] for field in model._meta.fields}
    statement = f"COPY {model._meta.db_table} ({_quoted(columns)}) FROM STDIN (FORMAT BINARY)"
    return statement, [types[column] for column in columns]


def _quoted(columns: Iterable[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def _as_text(value: object) -> str:
    return "\\x" + value.hex() if isinstance(value, bytes) else str(value)
