from datetime import timedelta
from typing import Any

from django.utils import timezone
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request

from runs.protocol.vocabulary import RunKind
from teams.actions.tokens import find_token, note_use
from teams.models import Membership, Token, User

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
