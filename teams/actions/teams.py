from decimal import Decimal
from typing import TypedDict, Unpack

from django.db import IntegrityError, transaction

from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role, Team
from teams.names import clean_name
from teams.refusals import Conflict, Forbidden, Refused


class TeamChanges(TypedDict, total=False):
    name: str
    monthly_budget: Decimal | None
    default_spending_limit: Decimal | None


_ACTIONS = {"name": "team.rename", "monthly_budget": "budget.monthly", "default_spending_limit": "budget.default_limit"}


@transaction.atomic
def create_team(member: Membership, name: str) -> Membership:
    # A new team has no budget. An owner can lift their own anyway; anyone else would be stepping round one.
    if not member.is_owner:
        raise Forbidden("Only an owner can create a team, because a new team sets its own budget.")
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
