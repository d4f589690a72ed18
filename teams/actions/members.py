from uuid import UUID

from django.db import transaction

from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role, Team
from teams.queries import get_member
from teams.refusals import Conflict


@transaction.atomic
def change_role(member: Membership, member_id: UUID, role: Role) -> Membership:
    other = _locked(member, member_id)
    require_role(member, Role.OWNER)
    if other.role != role:
        record(member, "member.role", other.user.username, **{"from": other.role, "to": role})
        set_role(other, role)
    return other


def set_role(member: Membership, role: Role) -> None:
    """Call with the team's row locked, and with a role that differs."""
    keep_an_owner(member)
    member.role = role
    member.save(update_fields=["role"])
    # On a promotion too: an invitation that outlived a demotion is void only while its maker is no owner.
    member.invitations.all().delete()


@transaction.atomic
def remove_member(member: Membership, member_id: UUID) -> Membership:
    """Owners remove anyone; anyone may leave. Their tokens and invitations go with them, and their runs stay."""
    other = _locked(member, member_id)
    leaving = other.pk == member.pk
    if not leaving:
        require_role(member, Role.OWNER)
    keep_an_owner(other)
    record(member, "member.leave" if leaving else "member.remove", other.user.username, role=other.role)
    other.delete()
    return other


def keep_an_owner(leaving: Membership) -> None:
    """Call with the team's row locked."""
    owners = leaving.team.memberships.filter(role=Role.OWNER)
    if leaving.is_owner and not owners.exclude(pk=leaving.pk).exists():
        raise Conflict(
            f"{leaving.user.username} is the only owner of {leaving.team.name}. Make someone else an owner first."
        )


def _locked(member: Membership, member_id: UUID) -> Membership:
    # Without the lock, two owners who demote each other at once would each see that one remains.
    Team.objects.select_for_update(no_key=True).get(pk=member.team_id)
    return get_member(member, member_id)
