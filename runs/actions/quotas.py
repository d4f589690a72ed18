"""Sets a team's quota."""

from decimal import Decimal
from typing import Annotated

from django.db import transaction
from pydantic import Field, StrictInt

from runs.actions.launch import wake_workers
from runs.protocol.fields import DollarsOrZero
from runs.protocol.spec import money_text
from runs.queries.quotas import quota_of
from teams.access import require_operator
from teams.models import AuditEntry, Membership, Team
from teams.validation import Body, validated

AtOnce = Annotated[StrictInt, Field(ge=0, le=1_000_000)]


class QuotaChanges(Body):
    monthly_spending: DollarsOrZero | None = None
    gpus: AtOnce | None = None
    runs: AtOnce | None = None


@transaction.atomic
def set_quota(member: Membership, team: Team, body: object) -> None:
    """A lower quota holds back or refuses later runs, and stops none."""
    require_operator(member)
    changes = validated(QuotaChanges, body)
    # Launches hold this lock while they count the team's money.
    quota = quota_of(Team.objects.select_for_update(no_key=True).get(pk=team.pk))
    for name in sorted(changes.model_fields_set):
        before, value = getattr(quota, name), getattr(changes, name)
        if before != value:
            setattr(quota, name, value)
            _record(member, team, f"quota.{name}", {"from": _text(before), "to": _text(value)})
    if any(getattr(quota, name) is not None for name in QuotaChanges.model_fields):
        quota.save()
    else:
        quota.delete()
    wake_workers()


def _record(member: Membership, team: Team, action: str, detail: dict[str, str | None]) -> None:
    """Both the operator's team and the team that is limited are told."""
    for told in {member.team, team}:
        AuditEntry.objects.create(team=told, actor=member.user.username, action=action, target=team.name, detail=detail)


def _text(value: Decimal | int | None) -> str | None:
    return money_text(value) if isinstance(value, Decimal) else None if value is None else str(value)
