"""Bulk reads and writes as plain SQL, since building a query in the ORM costs more than running it."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from uuid import UUID

import msgspec
from django.db import connection, models
from psycopg import postgres, pq
from psycopg.adapt import Dumper

from teams.prepared import run_prepared

Row = dict[str, Any]
RowWriter = Callable[[Sequence[Any]], None]
# Behind a subquery, since the planner would take longer to weigh each id than the index takes to find it.
_AMONG = "id = ANY((SELECT %s::uuid[])::uuid[])"


def row_key(run_id: UUID, *identity: object) -> bytes:
    """The same for the same identity, so that the primary key finds a repeat."""
    text = msgspec.json.format(msgspec.json.encode(identity), indent=0)
    # Stored keys are of the standard library's JSON, which is slower, and differs only in what it escapes.
    if not text.isascii() or b"\x7f" in text:
        text = json.dumps(identity).encode()
    return hashlib.blake2b(text, digest_size=16, key=run_id.bytes).digest()


def row_id(run_id: UUID, *identity: object) -> str:
    """The key as `insert_rows` takes it."""
    return row_key(run_id, *identity).hex()


def select_rows(model: type[models.Model], where: str, *values: Any, without: tuple[str, ...] = ()) -> list[Row]:
    """Each has the table's columns, in the order of the model's fields."""
    query, columns = _selecting(model, without)
    return [dict(zip(columns, row, strict=True)) for row in run_prepared(f"{query} WHERE {where}", values)]


def stored_rows(model: type[models.Model], ids: Collection[bytes]) -> dict[bytes, Row]:
    """Those of the ids that are in the table, each with its row."""
    if not ids:
        return {}
    query, columns = _selecting(model, ())
    # Not prepared, since a plan that was made for an empty table would read all of a full one.
    with connection.cursor() as cursor:
        cursor.execute(f"{query} WHERE {_AMONG}", ["{" + ",".join(map(bytes.hex, ids)) + "}"])
        return {row[0].bytes: dict(zip(columns, row, strict=True)) for row in cursor.fetchall()}


def copy_rows(model: type[models.Model], columns: tuple[str, ...], rows: Iterable[Sequence[Any]]) -> None:
    """The fastest way to add rows that are known to be new. A UUID is given as bytes, and JSON must be `storable`.

    Unlike `insert_rows` it keeps the sign of -0.0, so add 0.0 to a float: evidence must be the same by either way.
    """
    with open_copy(model, columns) as write:
        for row in rows:
            write(row)


@contextmanager
def open_copy(model: type[models.Model], columns: tuple[str, ...]) -> Iterator[RowWriter]:
    """While it is open, the connection takes no other statement."""
    statement, types = _copying(model, columns)
    with connection.cursor() as cursor, connection.wrap_database_errors:
        cursor.adapters.register_dumper(None, _StorableJson)
        with cursor.copy(statement) as copy:
            copy.set_types(types)
            yield copy.write_row


@contextmanager
def open_json_copy(model: type[models.Model], columns: tuple[str, str]) -> Iterator[RowWriter]:
    """As `open_copy`, for a key and a large document, and Postgres stores each while the caller makes the next.

    That takes the text format, which it stores every 64 KiB. Binary rows wait until there are 1,000.
    """
    statement = f"COPY {model._meta.db_table} ({_quoted(columns)}) FROM STDIN"
    with connection.cursor() as cursor, connection.wrap_database_errors, cursor.copy(statement) as copy:
        yield lambda row: copy.write_row((row[0].hex(), msgspec.json.encode(row[1]).decode()))


def insert_rows(model: type[models.Model], rows: Collection[Row], on_conflict: str = "") -> None:
    """All rows have the same keys. In `on_conflict`, the row that is in the table already is called `old`."""
    if not rows:
        return
    table, columns = model._meta.db_table, _quoted(next(iter(rows)))
    run_prepared(
        f"INSERT INTO {table} AS old ({columns}) "
        f"SELECT {columns} FROM jsonb_populate_recordset(NULL::{table}, %s) {on_conflict}",
        [json.dumps(list(rows), default=_as_text)],
    )


class _StorableJson(Dumper):
    format = pq.Format.BINARY
    oid = postgres.types["jsonb"].oid

    def dump(self, value: object) -> bytes:
        # The first byte is the version of jsonb's binary format.
        return b"\x01" + msgspec.json.encode(value)


@cache
def _selecting(model: type[models.Model], without: tuple[str, ...]) -> tuple[str, list[str]]:
    types = {column: kind for column, kind in _types(model).items() if column not in without}
    # Django has psycopg leave jsonb as text.
    selected = ", ".join(f'"{column}"::json' if kind == "jsonb" else f'"{column}"' for column, kind in types.items())
    return f"SELECT {selected} FROM {model._meta.db_table}", list(types)


@cache
def _copying(model: type[models.Model], columns: tuple[str, ...]) -> tuple[str, list[str]]:
    # In the binary format a UUID is just its bytes, and making a `UUID` of them would cost more than storing it.
    types = {column: "bytea" if kind == "uuid" else kind for column, kind in _types(model).items()}
    statement = f"COPY {model._meta.db_table} ({_quoted(columns)}) FROM STDIN (FORMAT BINARY)"
    return statement, [types[column] for column in columns]


def _types(model: type[models.Model]) -> dict[str, str]:
    return {str(field.column): str(field.db_type(connection)).partition("(")[0] for field in model._meta.fields}


def _quoted(columns: Iterable[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def _as_text(value: object) -> str:
    return "\\x" + value.hex() if isinstance(value, bytes) else str(value)
