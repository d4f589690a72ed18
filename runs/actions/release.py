from django.db import transaction
from django.db.models.functions import Coalesce, Now

from runs.actions.outputs import settle_outputs
from runs.actions.wake import wake_workers
from runs.models import Run
from runs.protocol.vocabulary import Status
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role
from teams.refusals import Conflict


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
