"""Saves planned runs, wakes the workers for them, and changes their limits and descriptions afterwards."""

import logging
from decimal import Decimal

from celery import current_app
from django.db import transaction
from django.utils import timezone

from runs.models import Run, Worker
from runs.protocol.spec import money_text
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.spending import blockers, budget_problems
from runs.queries.workers import online_workers
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role, Team
from teams.refusals import Conflict, Refused, refuse_all

WAKE_TASK = "workers.wake"
logger = logging.getLogger(__name__)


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


@transaction.atomic
def raise_limits(
    member: Membership, run: Run, *, spending_limit: Decimal | None = None, time_limit: int | None = None
) -> None:
    """Limits only go up: a lower one could already have been passed by the time the supervisor hears of it."""
    require_role(member, Role.MEMBER)
    team = lock_team(member)
    run.refresh_from_db(from_queryset=Run.objects.select_for_update(no_key=True))
    if run.spending_limit is None or run.status not in (Status.QUEUED, Status.RUNNING):
        raise Conflict("Limits can be raised only while a run is queued or running on a worker.")
    if hasattr(run, "cluster_job"):
        raise Conflict("The scheduler has this run's deadline, and will not move it. Resume it with larger limits.")
    if spending_limit is not None:
        if spending_limit < run.spending_limit:
            raise Refused(f"The limit can only be raised; it is ${money_text(run.spending_limit)}.", "spending_limit")
        refuse_all(budget_problems(team, spending_limit - run.spending_limit))
        run.spending_limit = spending_limit
    if time_limit is not None:
        if run.time_limit is None or time_limit < run.time_limit:
            current = f"it is {run.time_limit} seconds" if run.time_limit else "this run has none"
            raise Refused(f"The time limit can only be raised; {current}.", "time_limit")
        run.time_limit = time_limit
    run.save(update_fields=["spending_limit", "time_limit"])
    limits = {"spending_limit": money_text(run.spending_limit), "time_limit": run.time_limit}
    record(member, "run.raise_limits", run.id, name=run.name, **limits)
    wake_workers()


def annotate(
    member: Membership,
    run: Run,
    *,
    name: str | None = None,
    tags: list[str] | None = None,
    notes: str | None = None,
    archived: bool | None = None,
) -> None:
    """Change how a run is described and listed. Its evidence is untouched."""
    require_role(member, Role.MEMBER)
    if archived and not run.is_finished:
        raise Conflict(
            "A run can be archived once it has ended, so that nothing spends money out of sight.", "archived"
        )
    given = {"name": name, "tags": tags and list(dict.fromkeys(tags)), "notes": notes}
    changes: dict[str, object] = {column: value for column, value in given.items() if value is not None}
    if archived is not None:
        changes["archived_at"] = timezone.now() if archived else None
    Run.objects.filter(pk=run.pk).update(**changes)
    run.refresh_from_db()


def queue_of(worker: Worker) -> str:
    return f"worker.{worker.id}"


def wake_workers() -> None:
    """Once the transaction commits, ask every worker to look for a run to claim."""
    transaction.on_commit(_send)


def _send() -> None:
    for worker in online_workers().filter(draining=False):
        try:
            current_app.send_task(WAKE_TASK, queue=queue_of(worker), retry=False, ignore_result=True)
        except Exception as error:  # Each transport raises its own kinds.
            logger.warning("The broker did not take a wake-up; the reconciler will send it again: %s", error)
            return
