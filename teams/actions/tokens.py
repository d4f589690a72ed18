from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from typing import TypeVar
from uuid import UUID

from django.db import connection, models, transaction
from django.shortcuts import get_object_or_404
from django.utils import timezone

from teams.actions.audit import record
from teams.keys import key_digest, new_key
from teams.models import Membership, Team, Token, User
from teams.names import clean_name
from teams.queries import tokens_of

M = TypeVar("M", bound=models.Model)

TOKEN_PREFIX = "hld_"
# A write on every request would make all of a busy token's requests wait for one row.
LAST_USED_PRECISION = timedelta(minutes=1)
# As text, because every call of the API asks, and building the query cost several times as much as running it.
_HOLDER = (Membership, User, Team)
_COLUMNS = ", ".join(f"{model._meta.db_table}.{field.column}" for model in _HOLDER for field in model._meta.fields)
_BY_DIGEST = f"""
    SELECT token.id, token.last_used_at, {_COLUMNS} FROM teams_token AS token
    JOIN teams_membership ON teams_membership.id = token.membership_id
    JOIN teams_user ON teams_user.id = teams_membership.user_id
    JOIN teams_team ON teams_team.id = teams_membership.team_id
    WHERE token.digest = %s AND token.revoked_at IS NULL AND teams_user.is_active
"""


@transaction.atomic
def create_token(member: Membership, name: str) -> tuple[Token, str]:
    """The stored token and its key, which cannot be had again."""
    key = new_key(TOKEN_PREFIX)
    token = member.tokens.create(name=clean_name(name), digest=key_digest(key), prefix=key[:10])
    record(member, "token.create", token.name, prefix=token.prefix)
    return token, key


@transaction.atomic
def revoke_token(member: Membership, token_id: UUID) -> Token:
    token = get_object_or_404(tokens_of(member), pk=token_id)
    token.revoked_at = timezone.now()
    token.save(update_fields=["revoked_at"])
    record(member, "token.revoke", token.name, prefix=token.prefix, user=token.membership.user.username)
    return token


def member_for_token(key: str) -> Membership | None:
    with connection.cursor() as cursor:
        cursor.execute(_BY_DIGEST, [key_digest(key)])
        row = cursor.fetchone()
    if row is None:
        return None
    values, now = iter(row), timezone.now()
    token_id, last_used_at = islice(values, 2)
    if last_used_at is None or now - last_used_at > LAST_USED_PRECISION:
        Token.objects.filter(pk=token_id).update(last_used_at=now)
    member = _next_row(Membership, values)
    member.user, member.team = _next_row(User, values), _next_row(Team, values)
    return member


def _next_row(model: type[M], values: Iterator[object]) -> M:
    return model.from_db(connection.alias, [], list(islice(values, len(model._meta.fields))))
