"""Whose wrong passwords django-axes counts together. One person's guesses must not lock another out."""

import ipaddress
import secrets
from contextlib import suppress
from datetime import timedelta
from typing import Any

from axes.models import AccessAttempt
from django.conf import settings
from django.db.models import Q, Sum
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from teams.actions.audit import record_for_account
from teams.models import User

FAILURES_PER_CLIENT = 5
# Bounds the guesses of someone who has many addresses, or whose forged header a proxy passes on.
FAILURES_PER_USERNAME = 25
BROWSER_COOKIE = "heldout_browser"
BROWSER_LIFETIME = timedelta(days=365)
# Axes counts by address, so a known browser is given one from the block that is never routed (RFC 6666).
_BROWSER_PREFIX = "100::"


def client_address(request: HttpRequest) -> str:
    """Each proxy appends its own peer to X-Forwarded-For. Whatever stands further left is the client's own claim."""
    peer: str = request.META.get("REMOTE_ADDR", "")
    forwarded = request.headers.get("X-Forwarded-For", "").split(",")
    with suppress(IndexError, ValueError):
        # A peer on the open internet has gone round the proxy.
        if settings.PROXY_COUNT and not ipaddress.ip_address(peer).is_global:
            return str(ipaddress.ip_address(forwarded[-settings.PROXY_COUNT].strip().partition("%")[0]))
    return peer


def remember_browser(response: HttpResponse, user: User) -> None:
    """From now on it has a count of its own, even where all share an address, as through a tunnel."""
    response.set_signed_cookie(
        BROWSER_COOKIE,
        _BROWSER_PREFIX + secrets.token_bytes(6).hex(":", 2),
        salt=user.username,
        max_age=BROWSER_LIFETIME,
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite="Lax",
    )


def counted_address(request: HttpRequest) -> str:
    return _known_browser(request) or client_address(request)


def failure_limit(request: HttpRequest, credentials: dict[str, Any] | None) -> int:
    """Known browsers have a total of their own, so that strangers cannot use it up."""
    known = Q(ip_address__startswith=_BROWSER_PREFIX)
    recent = AccessAttempt.objects.filter(
        known if _known_browser(request) else ~known,
        username=(credentials or {}).get("username"),
        attempt_time__gte=timezone.now() - settings.AXES_COOLOFF_TIME,
    )
    total = recent.aggregate(total=Sum("failures_since_start", default=0))["total"]
    return FAILURES_PER_CLIENT if total < FAILURES_PER_USERNAME else 0


def record_lock_out(request: HttpRequest, username: str, **details: object) -> None:
    # Axes signals each try during a lock too, but counts only the one that began it.
    if vars(request)["axes_failures_since_start"] and (user := User.objects.filter(username=username).first()):
        record_for_account(user, "account.lock_out", address=client_address(request))


def _known_browser(request: HttpRequest) -> str | None:
    username = request.POST.get("username", "").strip()
    return request.get_signed_cookie(BROWSER_COOKIE, None, salt=username, max_age=BROWSER_LIFETIME)
