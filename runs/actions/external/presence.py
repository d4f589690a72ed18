"""Silence makes an external run lost, and any word from it brings it back."""

from datetime import timedelta

from django.db import transaction
from django.db.models import DateTimeField, ExpressionWrapper, F
from django.db.models.functions import Greatest
from django.utils import timezone

from runs.actions.ingest.lock import lock_run
from runs.actions.status import change_status
from runs.models import Run
from runs.protocol.vocabulary import EXECUTING, RunKind, Status
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict

LEASE = ("lease_expires_at",)


def require_reporter(member: Membership, run: Run) -> None:
    require_role(member, Role.MEMBER)
    if run.kind != RunKind.EXTERNAL:
        raise Conflict(f"Only an external run reports over HTTP, and this run is {run.kind}.")


def hear(member: Membership, run: Run, *, save: bool = True) -> Run:
    """Count this as a sign of life. Returns the run as it is now, locked until the transaction ends.

    A caller that writes the run's row anyway can save its `LEASE` with the rest.
    """
    require_reporter(member, run)
    run = lock_run(run.id)
    if run.ingested_at:
        return run
    # Not `last_heard_at`: a wrapper's heartbeat must not hide that the program inside it has gone silent.
    run.lease_expires_at = timezone.now() + timedelta(seconds=run.idle_timeout or 0)
    if save or run.status == Status.LOST:
        run.save(update_fields=LEASE)
    if run.status == Status.LOST:
        # Only a run that has ended may be archived, out of sight.
        status = Status.STOPPING if run.stop_requested else Status.RUNNING
        change_status(run.id, expect=[Status.LOST], to=status, archived_at=None)
        run.refresh_from_db()
    return run


@transaction.atomic
def heartbeat(member: Membership, run: Run) -> Run:
    return hear(member, run)


@transaction.atomic
def mark_idle_lost() -> None:
    quiet_from = ExpressionWrapper(F("last_heard_at") + F("idle_timeout") * timedelta(seconds=1), DateTimeField())
    live = Run.objects.filter(kind=RunKind.EXTERNAL, status__in=EXECUTING, concluded_at=None)
    idle = live.alias(due=Greatest(quiet_from, "lease_expires_at")).filter(due__lt=timezone.now())
    # A locked run is speaking at this moment.
    for run in idle.select_for_update(no_key=True, skip_locked=True).only("idle_timeout"):
        reason = f"Nothing was heard from this run for {run.idle_timeout:,} seconds. It comes back if it reports again."
        change_status(run.id, expect=EXECUTING, to=Status.LOST, reason=reason)
