"""Creates and changes teams, and adds users for the operator."""

from decimal import Decimal
from typing import TypedDict, Unpack

from django.db import IntegrityError, transaction

from teams.access import require_role
from teams.actions.audit import record
from teams.actions.members import set_role
from teams.models import AuditEntry, Membership, Quota, Role, Team, User
from teams.names import clean_name, clean_username
from teams.refusals import Conflict, Forbidden, Refused

_ACTIONS = {"name": "team.rename", "monthly_budget": "budget.monthly", "default_spending_limit": "budget.default_limit"}

FIRST_OWNER = "owner"
OPERATOR_TEAM = "default"
# No username can hold brackets, so no account can pass for the operator in the audit log.
OPERATOR = "(operator)"


class TeamChanges(TypedDict, total=False):
    name: str
    monthly_budget: Decimal | None
    default_spending_limit: Decimal | None


@transaction.atomic
def create_team(member: Membership, name: str) -> Membership:
    # A new team has no budget. An owner can lift their own anyway; anyone else would be evading one.
    if not member.is_owner:
        raise Forbidden("Only an owner can create a team, because a new team sets its own budget.")
    if not member.team.is_operator and Quota.objects.filter(team=member.team).exists():
        raise Forbidden("This team has a quota, which a new team would not have. Ask the operator to create it.")
    team = Team(name=clean_name(name))
    _check_distinct(team)
    _save(team)
    founder = team.memberships.create(user=member.user, role=Role.OWNER)
    record(founder, "team.create", team.name)
    return founder


@transaction.atomic
def change_team(member: Membership, **changes: Unpack[TeamChanges]) -> Team:
    """A lower budget refuses later launches. It does not stop a run whose limit is already reserved."""
    require_role(member, Role.OWNER)
    _check_amounts(changes)
    if "name" in changes:
        changes["name"] = clean_name(changes["name"])
    team = Team.objects.select_for_update(no_key=True).get(pk=member.team_id)
    for field, value in changes.items():
        if (before := getattr(team, field)) != value:
            setattr(team, field, value)
            if field == "name":
                _check_distinct(team)
            record(member, _ACTIONS[field], team.name, **{"from": _text(before), "to": _text(value)})
    _save(team)
    return team


def _check_amounts(changes: TeamChanges) -> None:
    budget, limit = changes.get("monthly_budget"), changes.get("default_spending_limit")
    if budget is not None and budget < 0:
        raise Refused("A budget cannot be negative.", "monthly_budget")
    if limit is not None and limit <= 0:
        raise Refused("A default spending limit must be above zero.", "default_spending_limit")


def _check_distinct(team: Team) -> None:
    if alike := Team.objects.filter(name__iexact=team.name).exclude(pk=team.pk).first():
        raise Conflict(f"There is already a team named {alike.name}.", "name")


def _save(team: Team) -> None:
    try:
        team.save()
    except IntegrityError:
        raise Conflict(f"There is already a team named {team.name}.", "name") from None


def _text(value: object) -> str | None:
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    return None if value is None else str(value)


@transaction.atomic
def add_user(
    username: str, team_name: str | None = None, role: Role | None = None, *, new_team: bool = False
) -> tuple[Membership, list[str]]:
    """Create whichever of user, team and membership is missing. Returns a sentence for each thing that it did.

    What is left out stays as it is, so a username alone changes nothing. It is for the command line, where nobody is
    signed in.
    """
    notes: list[str] = []
    user = _user(clean_username(username), notes)
    team = _own_team(user) if team_name is None else _team(clean_name(team_name, "team name"), user, new_team, notes)
    Team.objects.select_for_update(no_key=True).get(pk=team.pk)
    member = team.memberships.filter(user=user).first()
    if member is None:
        if role is None:
            raise Refused(f"{user.username} is not in {team.name} yet. Give --role to add them.")
        member = team.memberships.create(user=user, role=role)
        _record(member, "member.add", role=role)
    elif role and member.role != role:
        notes.append(f"Changed the role of {user.username} from {member.role} to {role}.")
        _record(member, "member.role", **{"from": member.role, "to": role})
        set_role(member, role)
    return member, notes


def first_owner() -> Membership:
    owners = Membership.objects.filter(team__is_operator=True, role=Role.OWNER).order_by("created_at")
    team = Team.objects.filter(is_operator=True).first()
    return owners.first() or add_user(FIRST_OWNER, team.name if team else OPERATOR_TEAM, Role.OWNER)[0]


def _user(username: str, notes: list[str]) -> User:
    if user := User.objects.filter(username=username).first():
        return user
    # Taking the one for the other would hand a newcomer someone else's account.
    if alike := User.objects.filter(username__iexact=username).first():
        raise Conflict(f"There is already a user {alike.username}. Use that spelling for them, or choose another name.")
    notes.append(f"Created the user {username}.")
    return User.objects.create_user(username)


def _own_team(user: User) -> Team:
    member = user.memberships.order_by("created_at").first()
    if member is None:
        raise Refused(f"No team has a user {user.username}. Check the name, or give --team and --role to add them.")
    return member.team


def _team(name: str, user: User, new_team: bool, notes: list[str]) -> Team:
    if team := Team.objects.filter(name=name).first():
        if new_team:
            raise Conflict(f"There is already a team named {name}. Leave out --new-team to add someone to it.")
        return team
    if alike := Team.objects.filter(name__iexact=name).first():
        raise Conflict(f"There is already a team named {alike.name}. Use that spelling, or choose another name.")
    rename = AuditEntry.objects.filter(action="team.rename", detail__from__iexact=name).order_by("id").last()
    if rename and not new_team:
        renamed = f"The team {name} is now named {rename.team.name}."
        if not rename.team.memberships.filter(user=user).exists():
            raise Conflict(f"{renamed} Give that name, or --new-team to create another {name}.")
        notes.append(renamed)
        return rename.team
    notes.append(f"Created the team {name}.")
    return Team.objects.create(name=name, is_operator=not Team.objects.exists())


def _record(member: Membership, action: str, **detail: str) -> None:
    AuditEntry.objects.create(
        team=member.team, actor=OPERATOR, action=action, target=member.user.username, detail=detail
    )
