"""What a member may see of their team. Another team's object is never in these."""

from uuid import UUID

from django.db.models import CharField, Count, F, Func, Q, QuerySet, Value
from django.shortcuts import get_object_or_404
from django.utils import timezone

from teams.access import require_role
from teams.keys import key_digest
from teams.models import AuditEntry, Invitation, Membership, Role, Secret, Team, Token, User


def memberships_of(user: User) -> QuerySet[Membership]:
    return user.memberships.select_related("team").order_by("created_at")


def members_of(member: Membership) -> QuerySet[Membership]:
    return member.team.memberships.select_related("user").order_by("created_at")


def get_member(member: Membership, member_id: UUID) -> Membership:
    return get_object_or_404(members_of(member), pk=member_id)


def invitations_of(member: Membership) -> QuerySet[Invitation]:
    require_role(member, Role.OWNER)
    return _open_invitations().filter(team=member.team).order_by("-created_at")


def find_invitation(key: str) -> Invitation | None:
    return _open_invitations().filter(digest=key_digest(key)).first()


def tokens_of(member: Membership) -> QuerySet[Token]:
    """A member's own tokens. An owner sees everyone's, so as to revoke one that has leaked."""
    tokens = Token.objects.filter(membership__team=member.team, revoked_at=None).select_related("membership__user")
    return (tokens if member.is_owner else tokens.filter(membership=member)).order_by("-created_at")


def secrets_of(member: Membership) -> QuerySet[Secret]:
    return member.team.secrets.defer("ciphertext").order_by("name")


def secret_names(team: Team) -> list[str]:
    return list(team.secrets.order_by("name").values_list("name", flat=True))


def audit_log(member: Membership) -> QuerySet[AuditEntry]:
    """Sign-ins tell where a person is, and when, so others' are for owners only."""
    entries = member.team.audit_entries.order_by("-id")
    others_sign_ins = Q(action__startswith="account.") & ~Q(actor=member.user.username)
    return entries if member.is_owner else entries.exclude(others_sign_ins)


def count_by_subject(entries: QuerySet[AuditEntry]) -> dict[str, int]:
    """The subject of `run.stop` is `run`."""
    subject = Func(F("action"), Value("."), Value(1), function="split_part", output_field=CharField())
    counts = entries.order_by().values(subject=subject).annotate(count=Count("id"))
    return dict(sorted((row["subject"], row["count"]) for row in counts))


def _open_invitations() -> QuerySet[Invitation]:
    # An owner who is demoted must not get back in through a link that they made earlier.
    invitations = Invitation.objects.filter(expires_at__gt=timezone.now(), invited_by__role=Role.OWNER)
    return invitations.select_related("team", "invited_by__user")
