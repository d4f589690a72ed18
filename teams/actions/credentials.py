"""Passwords, sign-in links and API tokens."""

import math
from datetime import timedelta
from uuid import UUID

from django.contrib.auth import authenticate
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import transaction
from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from django.utils import timezone

from teams.actions.audit import record
from teams.keys import key_digest, new_key
from teams.models import Membership, SignInLink, Token, User
from teams.names import clean_name
from teams.queries import tokens_of
from teams.refusals import Conflict, Refused, TooOften

MAX_PASSWORD = 1000

SIGN_IN_LINK_LIFETIME = timedelta(hours=24)

TOKEN_PREFIX = "hld_"
DEFAULT_DAYS = 90
MAX_DAYS = 3650
# A write on every request would make all of a busy token's requests wait for one row.
LAST_USED_PRECISION = timedelta(minutes=1)


@transaction.atomic
def set_password(member: Membership, password: str) -> None:
    """Ends the account's other sessions and unused sign-in links. The caller has made sure who is asking."""
    check_strength(member.user, password)
    member.user.set_password(password)
    member.user.save(update_fields=["password"])
    SignInLink.objects.filter(membership__user=member.user).delete()
    record(member, "password.set", member.user.username)


def confirm_password(request: HttpRequest, user: User, password: str) -> None:
    """Counts as a try at signing in, so that an open session or a token is no way round the throttle."""
    if not user.has_usable_password():
        raise Conflict("This account has no password yet. Open a sign-in link and set one on the Account page.")
    if authenticate(request, username=user.username, password=password) is not None:
        return
    # Taken off the request, or the middleware would replace this refusal with the sign-in page's.
    if vars(request).pop("axes_locked_out", False):
        raise TooOften("Too many wrong passwords. Try again in 15 minutes.", "current_password")
    raise Refused("That is not your current password.", "current_password")


def check_strength(user: User, password: str) -> None:
    if len(password) > MAX_PASSWORD:
        raise Refused(f"A password can have at most {MAX_PASSWORD:,} characters.", "new_password")
    try:
        validate_password(password, user)
    except ValidationError as error:
        raise Refused(" ".join(error.messages), "new_password") from None


def create_sign_in_key(member: Membership) -> str:
    key = new_key()
    SignInLink.objects.filter(expires_at__lt=timezone.now()).delete()
    SignInLink.objects.create(
        membership=member, digest=key_digest(key), expires_at=timezone.now() + SIGN_IN_LINK_LIFETIME
    )
    return key


def find_sign_in_link(key: str) -> SignInLink | None:
    links = SignInLink.objects.filter(
        digest=key_digest(key), expires_at__gt=timezone.now(), membership__user__is_active=True
    )
    return links.select_related("membership__user").first()


def spend_sign_in_link(link: SignInLink) -> bool:
    """Of two requests with one link, only one deletes the row."""
    return bool(link.delete()[0])


@transaction.atomic
def create_token(
    member: Membership, name: str, days: int | None = DEFAULT_DAYS, *, maker: Token | None = None
) -> tuple[Token, str]:
    """The stored token and its key, which cannot be had again. With no `days`, it never expires.

    It never outlives `maker`, the token that asks for it, or one that has leaked could renew itself for ever.
    """
    if days is not None and not 1 <= days <= MAX_DAYS:
        raise Refused(f"A token lasts from 1 to {MAX_DAYS:,} days, or never expires.", "days")
    key = new_key(TOKEN_PREFIX)
    expires_at = timezone.now() + timedelta(days=days) if days else None
    if maker and maker.expires_at:
        if expires_at is None:
            raise Refused("A token that expires cannot create one that does not. Use the Account page.", "days")
        expires_at = min(expires_at, maker.expires_at)
        days = math.ceil((expires_at - timezone.now()) / timedelta(days=1))
    token = member.tokens.create(name=clean_name(name), digest=key_digest(key), prefix=key[:10], expires_at=expires_at)
    record(member, "token.create", token.name, prefix=token.prefix, days=days or "unlimited")
    return token, key


@transaction.atomic
def revoke_token(member: Membership, token_id: UUID) -> Token:
    token = get_object_or_404(tokens_of(member), pk=token_id)
    token.revoked_at = timezone.now()
    token.save(update_fields=["revoked_at"])
    record(member, "token.revoke", token.name, prefix=token.prefix, user=token.membership.user.username)
    return token


def find_token(key: str) -> Token | None:
    """With its membership. It may have expired, and is not revoked."""
    tokens = Token.objects.filter(digest=key_digest(key), revoked_at=None, membership__user__is_active=True)
    return tokens.select_related("membership__user", "membership__team").first()


def note_use(token: Token) -> None:
    now = timezone.now()
    if token.last_used_at is None or now - token.last_used_at > LAST_USED_PRECISION:
        Token.objects.filter(pk=token.pk).update(last_used_at=now)
