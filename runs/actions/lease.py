"""A run's lease, which is kept on the database's clock, so that hosts need not agree on the time."""

from datetime import datetime, timedelta
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import Expression
from django.db.models.functions import Now

from runs.actions.charges import charge
from runs.actions.ingest.lock import lock_run
from runs.actions.status import change_status
from runs.models import Run
from runs.protocol.vocabulary import EXECUTING, Status, StopReason

LEASE_EXPIRED = "Its worker stopped reporting, so the console cannot tell what became of the job."


def lease_end(extra_seconds: float = 0) -> Expression:
    return Now() + timedelta(seconds=settings.LEASE_SECONDS + extra_seconds)


def orders_of(run_id: UUID) -> tuple[object, ...]:
    """All that a supervisor must act on when it changes."""
    return Run.with_deleted.values_list("status", "stop_requested", "spending_limit", "time_limit").get(pk=run_id)


@transaction.atomic
def renew(run_id: UUID, seconds: float, stopping: StopReason | None = None) -> Run:
    """Extend the lease and bill the time so far. The run comes back with its status, stop request and limits."""
    run = lock_run(run_id)
    if run.released_at is None:
        charge(run, seconds)
    Run.with_deleted.filter(pk=run_id).update(cost=run.cost, lease_expires_at=lease_end())
    if stopping and run.status == Status.RUNNING:
        change_status(run_id, expect=[Status.RUNNING], to=Status.STOPPING, stop_requested=stopping)
    return run


@transaction.atomic
def mark_expired_lost(now: datetime) -> list[UUID]:
    """Their slots and money stay held, because their processes may still exist."""
    expired = Run.objects.filter(
        status__in=EXECUTING, concluded_at=None, worker__isnull=False, lease_expires_at__lt=now
    )
    # A locked row is being written by its supervisor, which is therefore alive.
    run_ids = list(expired.select_for_update(skip_locked=True, no_key=True).values_list("id", flat=True))
    for run_id in run_ids:
        change_status(run_id, expect=EXECUTING, to=Status.LOST, reason=LEASE_EXPIRED)
    return run_ids
