from django.db import transaction

from runs.actions.status import change_status, end_in_queue
from runs.models import Run
from runs.protocol.vocabulary import RunKind, Status, StopReason
from teams.access import require_role
from teams.actions.audit import record
from teams.models import Membership, Role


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
    # A lost external run may speak again, and must then learn of the request.
    waiting = Run.objects.filter(pk=run.id, kind=RunKind.EXTERNAL, status=Status.LOST, ingested_at=None)
    asked = change_status(run.id, expect=[Status.RUNNING], to=Status.STOPPING, stop_requested=StopReason.USER)
    return asked or bool(waiting.update(stop_requested=StopReason.USER))
