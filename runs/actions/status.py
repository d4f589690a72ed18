"""Changes of a run's status, and a member's requests to stop or release it."""

from collections.abc import Collection
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Coalesce, Now

from runs.actions.launch import wake_workers
from runs.actions.outputs import settle_outputs
from runs.models import Run
from runs.protocol.text import storable_text
from runs.protocol.vocabulary import UNFINISHED, RunKind, Status, StopReason
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role
from teams.refusals import Conflict


def change_status(
    run_id: UUID | str, *, expect: Collection[Status], to: Status, reason: str | None = None, **columns: Any
) -> bool:
    """The only writer of a run's status. False if the run was not in an expected one: someone else got there first."""
    columns.setdefault("finished_at", None if to in UNFINISHED else Now())
    runs = Run.objects.filter(pk=run_id, status__in=expect)
    return bool(runs.update(status=to, reason=reason and storable_text(reason), **columns))


def end_in_queue(run_id: UUID | str, to: Status, reason: str) -> bool:
    """No process ever existed, so there is nothing to release or to wait for."""
    return change_status(run_id, expect=[Status.QUEUED], to=to, reason=reason, released_at=Now(), ingested_at=Now())


@transaction.atomic
def request_stop(member: Membership, run: Run) -> None:
    """Stop a queued run at once; ask a running one to stop. Asking again, or too late, changes nothing."""
    require_role(member, Role.MEMBER)
    if stop_run(run):
        record(member, "run.stop", run.id, name=run.name)
    run.refresh_from_db()


def stop_run(run: Run) -> bool:
    """For a caller that has checked who is asking. False if there was nothing to stop."""
    return end_in_queue(run.id, Status.STOPPED, StopReason.USER) or _ask(run)


def _ask(run: Run) -> bool:
    # A lost external run or cluster job may report again, and must then learn of the request.
    may_return = Q(kind=RunKind.EXTERNAL) | Q(spec__has_key="cluster")
    waiting = Run.objects.filter(may_return, pk=run.id, status=Status.LOST, ingested_at=None)
    asked = change_status(run.id, expect=[Status.RUNNING], to=Status.STOPPING, stop_requested=StopReason.USER)
    return asked or bool(waiting.update(stop_requested=StopReason.USER))


def is_releasable(run: Run) -> bool:
    return run.status == Status.LOST and run.ingested_at is None


@transaction.atomic
def release(member: Membership, run: Run) -> None:
    """An owner vouches that a lost run's worker is gone. It frees slot, GPUs and money, and closes the evidence."""
    require_role(member, Role.OWNER)
    run.refresh_from_db(from_queryset=Run.objects.select_for_update(no_key=True))
    if not is_releasable(run):
        raise Conflict("Only a lost run that has not reported its end can be released.")
    settle_outputs(run.id, Status.LOST, None)
    Run.objects.filter(pk=run.pk).update(released_at=Coalesce("released_at", Now()), ingested_at=Now())
    record(member, "run.release", run.id, name=run.name)
    wake_workers()
    run.refresh_from_db()
