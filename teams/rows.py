"""Models from rows of plain SQL, for what is read so often that the ORM would cost more than Postgres does."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, connection
from django.db.models import Model
from django.db.models.base import ModelState

M = TypeVar("M", bound=Model)


def fetch(query: str, values: Sequence[Any]) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(query, values)
        return cursor.fetchall()


@contextmanager
def fetched_meanwhile(query: str, values: Sequence[Any]) -> Iterator[list[tuple[Any, ...]]]:
    """Postgres works on the query while the block runs. The list has its rows once the block ends."""
    rows: list[tuple[Any, ...]] = []
    with connection.cursor() as cursor:
        with connection.wrap_database_errors, connection.connection.pipeline():
            cursor.execute(query, values)
            yield rows
        rows += cursor.fetchall()


@cache
def names_of(model: type[Model]) -> tuple[str, ...]:
    return tuple(field.attname for field in model._meta.fields)


def columns_of(model: type[Model]) -> str:
    return ", ".join(f"{model._meta.db_table}.{name}" for name in names_of(model))


def stored(model: type[M], names: Iterable[str], values: Iterable[object], **related: Model | None) -> M:
    """As `from_db`, with no constructor or signal. It takes only as many values as names. Other fields are deferred."""
    instance, state = object.__new__(model), ModelState()
    state.adding, state.db = False, DEFAULT_DB_ALIAS
    vars(state)["fields_cache"] = related
    vars(instance).update(zip(names, values, strict=False), _state=state)
    return instance
