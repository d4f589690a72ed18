"""The runs that somebody should look at."""

from dataclasses import dataclass
from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from runs.models import Run
from runs.protocol.vocabulary import LIMIT_REASONS, UNFINISHED, Status, StopReason
from runs.queries.access import runs_of
from runs.queries.flags import flags_of
from teams.models import Membership

RECENT = timedelta(days=3)
LONG_WAIT = timedelta(minutes=10)
MOST_ENDED = 6
_UNSOUND = {
    "evidence_mismatch": "Its saved evidence did not pass the check, so it has no verdict.",
    "missing_evidence": "Some of its evidence is missing, so it has no verdict.",
    "held_out_leak": "It trained on a held-out task, so it has no verdict.",
}


@dataclass(frozen=True)
class Concern:
    run: Run
    message: str


def unfinished_runs(member: Membership) -> list[Run]:
    runs = runs_of(member).defer("spec", "request").filter(status__in=UNFINISHED)
    return list(runs.order_by("started_at", "created_at"))


def concerns_of(member: Membership, unfinished: list[Run]) -> list[Concern]:
    """A run that ended badly stops being a concern when it is resumed or archived, or after a few days."""
    concerns = [Concern(run, message) for run in unfinished if (message := _while_unfinished(run))]
    cut_short = Q(status=Status.STOPPED, reason__in=[*LIMIT_REASONS, StopReason.SHUTDOWN])
    unsound = Q(status=Status.SUCCEEDED, evidence__comparison__reason__in=list(_UNSOUND))
    ended_badly = Q(status__in=[Status.FAILED, Status.LOST]) | cut_short | unsound
    is_fresh = Q(finished_at__gt=timezone.now() - RECENT, archived_at=None, resumed_by=None)
    holds_money = Q(status=Status.LOST, released_at=None, spending_limit__isnull=False)
    ended = (
        member.team.runs.filter((ended_badly & is_fresh) | holds_money)
        .select_related("evidence")
        .defer("spec", "request", "evidence__manifest")
    )
    return concerns + [Concern(run, _once_ended(run)) for run in ended.order_by("-finished_at")[:MOST_ENDED]]


def _while_unfinished(run: Run) -> str:
    if run.status == Status.QUEUED and not run.held_for and timezone.now() - run.created_at > LONG_WAIT:
        return f"It has been queued for over {LONG_WAIT.seconds // 60} minutes."
    return " ".join(flag.message for flag in flags_of(run))


def _once_ended(run: Run) -> str:
    if run.status == Status.SUCCEEDED:
        return _UNSOUND[run.evidence.comparison["reason"]]
    if run.status == Status.STOPPED and run.reason == StopReason.SHUTDOWN:
        return "Its worker was shut down before it could finish."
    if run.status == Status.STOPPED:
        return f"It reached its {str(run.reason).replace('_', ' ')} before it could finish."
    if run.status == Status.LOST and run.released_at is None and run.spending_limit:
        return "Its worker went silent. It holds a slot and reserved money until it is released."
    return run.reason or "It ended without a reason."
