from uuid import UUID

from runs.models import Run
from runs.queries.access import runs_of
from teams.models import Membership
from teams.refusals import Conflict, Refused


def ended_run(member: Membership, run_id: UUID | str | None, field: str, wanted: str = "outputs") -> Run:
    """The run that a body's `field` names, once what is `wanted` of it can no longer change."""
    try:
        run = runs_of(member).filter(pk=UUID(str(run_id))).first()
    except ValueError:
        run = None
    if run is None:
        raise Refused(f"The team has no run {run_id}.", field)
    if run.ingested_at is None:
        raise Conflict(f"{run.name} has not ended, so its {wanted} may still change.", field)
    return run
