"""The two facts that end a worker's run: its last process is gone, and all that it produced is stored."""

from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.db.models.functions import Now

from runs.actions.charges import charge
from runs.actions.ingest import lock_open_run
from runs.actions.ingest.lock import lock_run
from runs.actions.outputs import settle_outputs
from runs.actions.status import change_status
from runs.actions.wake import wake_workers
from runs.models import Run
from runs.protocol.vocabulary import EXECUTING, Status
from runs.runtimes.messages import Ending


@transaction.atomic
def record_exit(run_id: UUID, ending: Ending) -> None:
    """Settle the bill, and free the slot, the GPUs and the reserved money."""
    run = lock_run(run_id)
    charge(run, ending.seconds)
    run.released_at = run.released_at or Now()
    run.save(update_fields=["cost", "released_at"])
    wake_workers()


@transaction.atomic
def record_ending(run_id: UUID, ending: Ending) -> None:
    """The final status comes last, so that whoever sees it also finds every event and output."""
    run = lock_open_run(run_id)
    status, reason = _outcome(ending)
    settle_outputs(run_id, status, ending.exit_code)
    # A run that was given up for lost, but had ended by itself meanwhile, gets the status that is true.
    change_status(
        run_id,
        expect=[*EXECUTING, Status.LOST],
        to=status,
        reason=reason,
        exit_code=ending.exit_code,
        finished_at=run.started_at and run.started_at + timedelta(seconds=ending.seconds),
        ingested_at=Now(),
        delivered=run.delivered | {"ending": True},
    )


def was_released_by_owner(run_id: UUID) -> bool:
    """Tells an owner's release from a `record_ending` whose commit was never acknowledged."""
    return Run.objects.filter(pk=run_id, ingested_at__isnull=False).exclude(delivered__has_key="ending").exists()


def _outcome(ending: Ending) -> tuple[Status, str | None]:
    causes = {Status.LOST: ending.lost, Status.FAILED: ending.failure, Status.STOPPED: ending.stopped}
    return next(((status, cause) for status, cause in causes.items() if cause), (Status.SUCCEEDED, None))
