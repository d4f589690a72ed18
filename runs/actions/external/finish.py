from typing import Annotated, Literal, Self

from django.db import transaction
from django.db.models.functions import Now
from pydantic import BeforeValidator, Field, StrictInt, model_validator

from runs.actions.external.presence import hear
from runs.actions.masking import masker_for
from runs.actions.outputs import settle_outputs
from runs.actions.status import change_status
from runs.models import RankExit, Run
from runs.protocol.events import MAX_MESSAGE_CHARACTERS
from runs.protocol.text import storable
from runs.protocol.vocabulary import EXECUTING, Status, StopReason
from teams.models import Membership
from teams.refusals import Conflict
from teams.validation import Body

MAX_RANKS = 100_000
INTERRUPTED = "The job was interrupted."


class Finish(Body):
    """`interrupted` is for a job that may be started again: the run is lost until it is."""

    status: Literal["succeeded", "failed", "stopped", "interrupted"]
    exit_code: Annotated[StrictInt, Field(gt=-(2**31), lt=2**31)] | None = None
    reason: Annotated[str, BeforeValidator(storable)] | None = None
    rank: Annotated[StrictInt, Field(ge=0, lt=MAX_RANKS)] = 0
    ranks: Annotated[StrictInt, Field(ge=1, le=MAX_RANKS, description="The run ends when this many have.")] = 1
    restart: Annotated[StrictInt, Field(ge=0, lt=2**31, description="How often the job has been requeued.")] = 0

    @model_validator(mode="after")
    def _rank_exists(self) -> Self:
        if self.rank >= self.ranks:
            raise ValueError("needs a rank below ranks, since ranks count from 0")
        return self


@transaction.atomic
def finish(member: Membership, run: Run, ending: Finish, token: str) -> None:
    """Record how one rank ended. The last rank ends the run. Saying the same again changes nothing."""
    run = hear(member, run)
    reason = masker_for(member.team_id, token).sentence(ending.reason or "").strip()[:MAX_MESSAGE_CHARACTERS]
    if run.ingested_at:
        _require_repeat(run, ending)
    else:
        _record_exit(run, ending, reason)


def _require_repeat(run: Run, ending: Finish) -> None:
    if not run.rank_exits.filter(restart=ending.restart, rank=ending.rank, status=ending.status).exists():
        raise Conflict(f"This run has already finished as {run.status}.", "status")


def _record_exit(run: Run, ending: Finish, reason: str) -> None:
    outcome = {"status": ending.status, "exit_code": ending.exit_code, "reason": reason or None}
    run.rank_exits.update_or_create(restart=ending.restart, rank=ending.rank, defaults=outcome)
    if ending.status == "stopped":
        change_status(run.id, expect=[Status.RUNNING], to=Status.STOPPING, stop_requested=StopReason.USER)
        run.stop_requested = StopReason.USER
    exits = run.rank_exits.filter(restart=ending.restart, rank__lt=ending.ranks)
    if exits.count() < ending.ranks:
        return
    # The first failure is the cause. The other ranks usually fail, or are interrupted, because it did.
    failure = exits.filter(status="failed").order_by("id").first()
    interruption = exits.filter(status="interrupted").order_by("id").first()
    if interruption and not (failure or run.stop_requested):
        sentence = f"{interruption.reason or INTERRUPTED} The run comes back if the job starts again."
        settle_outputs(run.id, Status.LOST, interruption.exit_code)
        change_status(run.id, expect=EXECUTING, to=Status.LOST, reason=sentence)
        # Not every scheduler counts restarts, so the next one may report under the same number.
        exits.delete()
    else:
        _end(run, failure, ending)


def _end(run: Run, failure: RankExit | None, last: Finish) -> None:
    # A program that exits with 0 when it is told to stop has still not done all its work.
    if run.stop_requested:
        status, reason = Status.STOPPED, run.stop_requested
    elif failure:
        cause = failure.reason or "The job reported that it failed."
        status, reason = Status.FAILED, f"Rank {failure.rank}: {cause}" if last.ranks > 1 else cause
    else:
        status, reason = Status.SUCCEEDED, None
    settle_outputs(run.id, status, (failure or last).exit_code)
    ended = {"exit_code": (failure or last).exit_code, "released_at": Now(), "ingested_at": Now()}
    change_status(run.id, expect=EXECUTING, to=status, reason=reason, lease_expires_at=None, **ended)
