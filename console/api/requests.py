"""How the API reads a request: its token, body, query parameters and page."""

import json
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import IO, Any

from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.pagination import BasePagination
from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from console.paging import page_of
from runs.protocol.text import MAX_DEPTH, storable
from runs.protocol.vocabulary import RunKind
from teams.actions.credentials import find_token, note_use
from teams.models import Membership, Token, User
from teams.refusals import Refused, TooLarge

# The routes that `heldout run --here` calls for a run that it has launched.
_REPORTING_ROUTES = {"events", "log-text", "heartbeat", "output-file", "finish"}
_READING_ROUTES = {"run", "outputs", "comparison"}
# For the wrapper to repeat a `finish/` whose answer it missed, and to read the verdict.
AFTER_CONCLUSION = timedelta(minutes=15)
MAX_BODY_MIB = 2
MAX_BIGINT = 2**63 - 1
DEFAULT_ROWS = 100
MAX_ROWS = 1000
MEBIBYTE = 1024 * 1024
MAX_FILE_MIB = 64 * 1024


class BearerAuthentication(BaseAuthentication):
    """The API takes no cookie, so another site cannot borrow a browser's session to call it."""

    def authenticate(self, request: Request) -> tuple[User, Membership] | None:
        scheme, _, key = request.headers.get("Authorization", "").strip().partition(" ")
        if scheme.lower() != "bearer":
            return None
        token = find_token(key.strip())
        if token is None:
            raise AuthenticationFailed("This token is unknown or has been revoked.")
        if token.is_expired and not _reports_its_own_run(request, token):
            raise AuthenticationFailed(
                f"This token expired on {token.expires_at:%Y-%m-%d at %H:%M} UTC. Create another on the Account page."
            )
        note_use(token)
        return token.membership.user, token.membership

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


def _reports_its_own_run(request: Request, token: Token) -> bool:
    """An expired token may finish its run: a job cannot get a new one, and its machine may not outlive it."""
    route, member = request.resolver_match, token.membership
    allowed = _READING_ROUTES if request.method == "GET" else _REPORTING_ROUTES
    if route is None or route.url_name not in allowed:
        return False
    runs = member.team.runs.filter(
        pk=route.kwargs["run_id"],
        kind=RunKind.EXTERNAL,
        created_by=member.user,
        created_at__range=(token.created_at, token.expires_at),
    )
    return runs.exclude(concluded_at__lt=timezone.now() - AFTER_CONCLUSION).exists()


class BearerScheme(OpenApiAuthenticationExtension):
    target_class = BearerAuthentication
    name = "token"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer", "description": "An API token: one user in one team."}


class JSONParser(BaseParser):
    """Gives only what Postgres can store, so no view has to think about NUL, lone surrogates or NaN."""

    media_type = "application/json"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> Any:
        body = stream.read(MAX_BODY_MIB * MEBIBYTE + 1)
        if len(body) > MAX_BODY_MIB * MEBIBYTE:
            raise TooLarge(f"A JSON body is limited to {MAX_BODY_MIB} MiB.")
        try:
            return storable(json.loads(body))
        except ValueError as error:
            raise Refused(f"The body is not JSON: {error}.") from None
        except RecursionError:
            raise Refused(f"The body is nested more than {MAX_DEPTH} levels deep.") from None


class LengthRequired(Refused):
    status = 411


class RawBody:
    """A body that is streamed instead of parsed. Its declared length is checked before any of it is read."""

    def __init__(self, request: Request, what: str, limit_mib: int) -> None:
        # Django would read a chunked body as an empty one.
        if "Transfer-Encoding" in request.headers:
            raise LengthRequired("Send the body with a Content-Length, not in chunks.", "Content-Length")
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise Refused("Send the body as it is, not compressed.", "Content-Encoding")
        if request.content_type.startswith("multipart/"):
            raise Refused("Send the bytes themselves as the body (curl --data-binary @FILE), not a form.")
        length = request.headers.get("Content-Length") or "0"
        self._stream = request.stream
        self._left = int(length) if length.isdecimal() else 0
        self.size = self._left
        if self._left > limit_mib * MEBIBYTE:
            raise TooLarge(f"{what} is limited to {limit_mib:,} MiB, and this one is {self._left:,} bytes.")

    def read(self, size: int) -> bytes:
        if not self._left:
            return b""
        try:
            block = self._stream.read(min(size, self._left))
        except OSError:
            block = b""
        if not block:
            raise Refused(f"The body ended {self._left:,} bytes short of its Content-Length, so nothing was stored.")
        self._left -= len(block)
        return block

    def whole(self) -> bytes:
        return b"".join(iter(lambda: self.read(MEBIBYTE), b""))


class AnyAccept(DefaultContentNegotiation):
    """Each route has one format, so headers that name another, such as the default of `curl -d`, are not refused."""

    def select_parser(self, request: Request, parsers: Iterable[BaseParser]) -> BaseParser | None:
        parsers = list(parsers)
        return super().select_parser(request, parsers) or next(iter(parsers), None)

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        renderer = next(iter(renderers))
        return renderer, renderer.media_type


def whole_number(request: Request, name: str, default: int, *, least: int = 0, most: int = MAX_BIGINT) -> int:
    text = request.query_params.get(name)
    if text is None:
        return default
    if not (re.fullmatch(r"[0-9]{1,19}", text) and least <= int(text) <= most):
        span = f"of at least {least}" if most == MAX_BIGINT else f"from {least} to {most}"
        raise Refused(f"{name} must be a whole number {span}.", name)
    return int(text)


def page_size(request: Request) -> int:
    return whole_number(request, "limit", DEFAULT_ROWS, least=1, most=MAX_ROWS)


def next_page_url(request: Request, cursor: str | int | None) -> str | None:
    return replace_query_param(request.build_absolute_uri(), "cursor", cursor) if cursor else None


class KeysetPagination(BasePagination):
    """A list that is not a queryset is short, and comes whole."""

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> list[Any]:
        size = page_size(request)
        self._next: str | None = None
        if not isinstance(queryset, QuerySet):
            return list(queryset)
        page = page_of(queryset, request.query_params.get("cursor"), size, unique=view.ordering_is_unique)
        self._next = next_page_url(request, page.next_cursor)
        return page.rows

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": data, "next": self._next})

    def get_paginated_response_schema(self, schema: Any) -> dict[str, Any]:
        properties = {"results": schema, "next": {"type": ["string", "null"]}}
        return {"type": "object", "required": list(properties), "properties": properties}

    def get_schema_operation_parameters(self, view: Any) -> list[dict[str, Any]]:
        limit = {"type": "integer", "minimum": 1, "maximum": MAX_ROWS, "default": DEFAULT_ROWS}
        return [
            {"name": "cursor", "in": "query", "description": "Taken from `next`.", "schema": {"type": "string"}},
            {"name": "limit", "in": "query", "description": "Rows on a page.", "schema": limit},
        ]
