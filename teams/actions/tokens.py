from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.shortcuts import get_object_or_404
from django.utils import timezone

from teams.actions.audit import record
from teams.keys import key_digest, new_key
from teams.models import Membership, Token
from teams.names import clean_name
from teams.prepared import run_prepared
from teams.queries import MEMBER_COLUMNS, member_from, tokens_of

TOKEN_PREFIX = "hld_"
# A write on every request would make all of a busy token's requests wait for one row.
LAST_USED_PRECISION = timedelta(minutes=1)
# As text, because every call of the API asks, and building the query cost several times as much as running it.
_BY_DIGEST = f"""
    SELECT token.id, token.last_used_at, {MEMBER_COLUMNS} FROM teams_token AS token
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
    for token_id, last_used_at, *holder in run_prepared(_BY_DIGEST, [key_digest(key)]):
        now = timezone.now()
        if last_used_at is None or now - last_used_at > LAST_USED_PRECISION:
            Token.objects.filter(pk=token_id).update(last_used_at=now)
        return member_from(holder)
    return None
