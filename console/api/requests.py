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

# MERGED authentication.py:
# What `heldout run --here` asks of a run that it has launched.
_REPORTING_ROUTES = {"events", "log-text", "heartbeat", "output-file", "finish"}
_READING_ROUTES = {"run", "outputs", "comparison"}
# For the wrapper to repeat a `finish/` whose answer it missed, and to read the verdict.
AFTER_CONCLUSION = timedelta(minutes=15)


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
    """A job cannot be handed a new token, and its machine may be gone before anyone could deliver its spool."""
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


# MERGED parsers.py:
MAX_BODY_MIB = 2


class JSONParser(BaseParser):
    """Gives only what Postgres can store, so no view has to think about NUL, lone surrogates or NaN."""

    media_type = "application/json"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Mapping[str, Any] | None = None
    ) -> Any:
        body = stream.read(MAX_BODY_MIB * 2**20 + 1)
        if len(body) > MAX_BODY_MIB * 2**20:
            raise TooLarge(f"A JSON body is limited to {MAX_BODY_MIB} MiB.")
        try:
            return storable(json.loads(body))
        except ValueError as error:
            raise Refused(f"The body is not JSON: {error}.") from None
        except RecursionError:
            raise Refused(f"The body is nested more than {MAX_DEPTH} levels deep.") from None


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


# MERGED parameters.py:
LARGEST = 2**63 - 1


def whole_number(request: Request, name: str, default: int, *, least: int = 0, most: int = LARGEST) -> int:
    text = request.query_params.get(name)
    if text is None:
        return default
    if not (re.fullmatch(r"[0-9]{1,19}", text) and least <= int(text) <= most):
        span = f"of at least {least}" if most == LARGEST else f"from {least} to {most}"
        raise Refused(f"{name} must be a whole number {span}.", name)
    return int(text)


# MERGED pagination.py:
DEFAULT_ROWS = 100
MOST_ROWS = 1000


class KeysetPagination(BasePagination):
    """A list that is not a queryset is short, and comes whole."""

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> list[Any]:
        size = whole_number(request, "limit", DEFAULT_ROWS, least=1, most=MOST_ROWS)
        self._next: str | None = None
        if not isinstance(queryset, QuerySet):
            return list(queryset)
        page = page_of(queryset, request.query_params.get("cursor"), size, unique=view.ordering_is_unique)
        self._next = page.next_cursor and replace_query_param(request.build_absolute_uri(), "cursor", page.next_cursor)
        return page.rows

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"results": data, "next": self._next})

    def get_paginated_response_schema(self, schema: Any) -> dict[str, Any]:
        properties = {"results": schema, "next": {"type": ["string", "null"]}}
        return {"type": "object", "required": list(properties), "properties": properties}

    def get_schema_operation_parameters(self, view: Any) -> list[dict[str, Any]]:
        limit = {"type": "integer", "minimum": 1, "maximum": MOST_ROWS, "default": DEFAULT_ROWS}
        return [
            {"name": "cursor", "in": "query", "description": "Taken from `next`.", "schema": {"type": "string"}},
            {"name": "limit", "in": "query", "description": "Rows on a page.", "schema": limit},
        ]
