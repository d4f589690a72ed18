from decimal import Decimal

from django.db import transaction
from django.utils import timezone

from runs.actions.wake import wake_workers
from runs.models import Run
from runs.protocol.billing import money_text
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.blockers import blockers
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role, Team
from teams.refusals import refuse_all


def lock_team(member: Membership) -> Team:
    """Held until the transaction ends, so that two launches cannot both take the last of a budget or share a key."""
    member.team = Team.objects.select_for_update(no_key=True).get(pk=member.team_id)
    return member.team


@transaction.atomic
def create_runs(member: Membership, runs: list[Run]) -> None:
    """Save planned runs, all or none. Being saved is what reserves a run's limit."""
    require_role(member, Role.MEMBER)
    lock_team(member)
    refuse_all(blockers(member, runs))
    for run in runs:
        _create(member, run)
    wake_workers()


def _create(member: Membership, run: Run) -> None:
    run.team, run.created_by = member.team, member.user
    if run.kind == RunKind.EXTERNAL:
        run.status = Status.RUNNING
        run.started_at = run.last_heard_at = timezone.now()
    else:
        run.cost, run.grace_seconds = Decimal(0), run.specification.grace_seconds
    run.save(force_insert=True)
    limit = run.spending_limit and money_text(run.spending_limit)
    record(member, "run.resume" if run.parent_id else "run.launch", run.id, name=run.name, spending_limit=limit)
