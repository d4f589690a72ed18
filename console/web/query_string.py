"""A page's view state is in its query string. These helpers read it and build the links that change it."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from django.core.paginator import Page
from django.db.models import QuerySet
from django.http import HttpRequest
from django_filters import FilterSet

from console.paging import page_of
from teams.refusals import Refused


@dataclass(frozen=True)
class Chip:
    label: str
    url: str
    count: int | None
    active: bool


def url_with(request: HttpRequest, **changes: object) -> str:
    """The first page of this list, with other parameters. None removes one."""
    query = {**dict(request.GET.lists()), "cursor": None, **changes}
    given = {name: value for name, value in query.items() if value is not None}
    return f"{request.path}?{urlencode(given, doseq=True)}".removesuffix("?")


def toggle_chip(request: HttpRequest, name: str, value: str, label: str, count: int | None = None) -> Chip:
    active = request.GET.get(name) == value
    return Chip(label, url_with(request, **{name: None if active else value}), count, active)


def whole_number(request: HttpRequest, name: str) -> int | None:
    text = request.GET.get(name)
    if text and not re.fullmatch("[0-9]{1,18}", text):
        raise Refused(f"In the address, {name} must be a whole number.", name)
    return int(text) if text else None


def search_text(request: HttpRequest) -> str:
    return request.GET.get("q", "").replace("\0", "").strip()


def filtered(filters: FilterSet) -> QuerySet:
    """A filter that cannot be read is refused, since ignoring it would show rows that were not asked for."""
    for name, errors in filters.errors.items():
        raise Refused(f"The filter “{name}” in the address cannot be used. {errors[0]}", name)
    return filters.qs


def paged(request: HttpRequest, rows: QuerySet, size: int = 50, *, unique: bool = False) -> dict[str, Any]:
    """Context for components/cursor_pager.html, with the page's `rows`."""
    page = page_of(rows, request.GET.get("cursor"), size, unique=unique)
    return {"rows": page.rows, **pager_links(request, page.next_cursor)}


def numbered_page_links(request: HttpRequest, page: Page) -> dict[str, str | None]:
    return {
        "earlier_url": url_with(request, page=page.number - 1) if page.has_previous() else None,
        "later_url": url_with(request, page=page.number + 1) if page.has_next() else None,
    }


def pager_links(request: HttpRequest, next_cursor: str | int | None) -> dict[str, str | None]:
    return {
        "first_url": url_with(request) if request.GET.get("cursor") else None,
        "next_url": url_with(request, cursor=next_cursor) if next_cursor else None,
    }
