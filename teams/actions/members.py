"""Roles, removals and invitations."""

from datetime import timedelta
from uuid import UUID

from django.db import IntegrityError, transaction
from django.http import Http404
from django.shortcuts import get_object_or_404
from django.utils import timezone

from teams.access import require_role
from teams.actions.audit import record
from teams.actions.credentials import check_strength
from teams.keys import key_digest, new_key
from teams.models import Invitation, Membership, Role, Team, User
from teams.names import clean_name, clean_username
from teams.queries import find_invitation, get_member, invitations_of
from teams.refusals import Conflict, Refused

DEFAULT_DAYS = 7
MAX_DAYS = 30
MAX_OPEN_INVITATIONS = 200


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
    _keep_an_owner(member)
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
    _keep_an_owner(other)
    record(member, "member.leave" if leaving else "member.remove", other.user.username, role=other.role)
    other.delete()
    return other


def _keep_an_owner(leaving: Membership) -> None:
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


@transaction.atomic
def invite(member: Membership, role: Role, note: str = "", days: int = DEFAULT_DAYS) -> tuple[Invitation, str]:
    """The invitation and its key, which cannot be had again."""
    require_role(member, Role.OWNER)
    if not 1 <= days <= MAX_DAYS:
        raise Refused(f"An invitation lasts from 1 to {MAX_DAYS} days.", "days")
    if invitations_of(member).count() >= MAX_OPEN_INVITATIONS:
        raise Conflict(f"A team can have {MAX_OPEN_INVITATIONS} open invitations. Revoke one first.")
    key = new_key()
    invitation = member.team.invitations.create(
        invited_by=member,
        role=role,
        note=clean_name(note, "note", required=False),
        digest=key_digest(key),
        expires_at=timezone.now() + timedelta(days=days),
    )
    record(member, "invitation.create", invitation.note, role=role, days=days)
    return invitation, key


@transaction.atomic
def revoke_invitation(member: Membership, invitation_id: UUID) -> None:
    invitation = get_object_or_404(member.team.invitations, pk=invitation_id)
    require_role(member, Role.OWNER)
    record(member, "invitation.revoke", invitation.note, role=invitation.role)
    invitation.delete()


@transaction.atomic
def accept_invitation(user: User, key: str) -> Membership:
    invitation = find_invitation(key)
    # Of two requests with one key, only one deletes the row.
    if invitation is None or not Invitation.objects.filter(pk=invitation.pk).delete()[0]:
        raise Http404("This invitation has expired, or has been used or revoked.")
    member, created = user.memberships.get_or_create(team=invitation.team, defaults={"role": invitation.role})
    if not created:
        raise Conflict(f"You are already in {invitation.team.name}. The link is still good for someone else.")
    record(member, "member.join", user.username, role=member.role, invited_by=invitation.invited_by.user.username)
    return member


@transaction.atomic
def sign_up(key: str, username: str, new_password: str) -> Membership:
    """Create an account and accept the invitation with it."""
    username = clean_username(username)
    taken = Conflict(f"The username {username} is taken. If it is yours, sign in to accept.", "username")
    if User.objects.filter(username__iexact=username).exists():
        raise taken
    check_strength(User(username=username), new_password)
    try:
        user = User.objects.create_user(username, password=new_password)
    except IntegrityError:
        raise taken from None
    return accept_invitation(user, key)
