"""Keyset pagination for the pages and the API. Page 10,000 costs what page 1 does."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from django.core import signing
from django.core.exceptions import FieldDoesNotExist
from django.db.models import F, Model, Q, QuerySet

from teams.refusals import Refused

M = TypeVar("M", bound=Model)
T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: list[T]
    # None on the last page.
    next_cursor: str | None


@dataclass(frozen=True)
class _Key:
    name: str
    descending: bool
    nullable: bool

    def ordering(self) -> Any:
        # Nulls come last in either direction. NULLS LAST on a column without nulls would bypass its index.
        direction = F(self.name).desc if self.descending else F(self.name).asc
        return direction(nulls_last=self.nullable or None)

    def after(self, value: Any) -> Q:
        if value is None:
            return Q(pk__in=[])
        later = Q(**{f"{self.name}__{'lt' if self.descending else 'gt'}": value})
        return later | Q(**{f"{self.name}__isnull": True}) if self.nullable else later

    def at(self, value: Any) -> Q:
        return Q(**{f"{self.name}__isnull": True} if value is None else {self.name: value})


def page_of(rows: QuerySet[M], cursor: str | None, size: int, *, unique: bool = False) -> Page[M]:
    """`rows` is ordered by names of columns or annotations. Unless those are `unique`, the primary key breaks ties."""
    terms = [str(term) for term in rows.query.order_by] + ([] if unique else ["pk"])
    keys = [_Key(term.lstrip("-"), term.startswith("-"), _is_nullable(rows.model, term.lstrip("-"))) for term in terms]
    # Signed with the ordering, so that only values which came out of these columns are ever compared with them.
    salt = " ".join([rows.model._meta.label, *terms])
    named = {f"page_key_{index}": F(key.name) for index, key in enumerate(keys)}
    rows = rows.annotate(**named)
    if cursor:
        rows = rows.filter(_after(keys, _read(cursor, salt)))
    found = list(rows.order_by(*(key.ordering() for key in keys))[: size + 1])
    if len(found) <= size:
        return Page(found, None)
    return Page(found[:size], _write((getattr(found[size - 1], name) for name in named), salt))


def _is_nullable(model: type[Model], name: str) -> bool:
    try:
        return name != "pk" and model._meta.get_field(name).null
    except FieldDoesNotExist:
        return True


def _write(keys: Iterable[object], salt: str) -> str:
    return signing.Signer(salt=salt).sign_object([None if key is None else str(key) for key in keys])


def _read(cursor: str, salt: str) -> list[str | None]:
    try:
        return signing.Signer(salt=salt).unsign_object(cursor)
    except signing.BadSignature:
        raise Refused("This cursor is not from this list. Start again from the first page.", "cursor") from None


def _after(keys: list[_Key], values: list[str | None]) -> Q:
    later, tied = Q(pk__in=[]), Q()
    for key, value in zip(keys, values, strict=True):
        later |= tied & key.after(value)
        tied &= key.at(value)
    return later
