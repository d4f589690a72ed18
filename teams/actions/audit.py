from typing import Any

from teams.models import AuditEntry, Membership, Team, User
from teams.queries import memberships_of


def record(member: Membership, action: str, target: object, **detail: Any) -> None:
    """Call inside the action's transaction, so that the change and its entry stand or fall together."""
    AuditEntry.objects.create(
        team=member.team, actor=member.user.username, action=action, target=str(target), detail=detail
    )


def record_for_team(team: Team, action: str, target: object, **detail: Any) -> None:
    """For what the console does by itself."""
    AuditEntry.objects.create(team=team, actor="(automatic)", action=action, target=str(target), detail=detail)


def record_for_account(user: User, action: str, **detail: Any) -> None:
    """An account opens all of its teams, so each of them is told."""
    for member in memberships_of(user):
        record(member, action, user.username, **detail)
