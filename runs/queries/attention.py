"""Flags on a run, and the list of runs that need attention. Neither changes a run's status."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from runs.models import Run
from runs.protocol.spec import KILL_MARGIN_SECONDS, cost_of, money_text
from runs.protocol.vocabulary import LIMIT_REASONS, UNFINISHED, Status, StopReason
from runs.queries.access import runs_of
from teams.models import Membership

NEAR_LIMIT = Decimal("0.8")
# The least time from the warning to the stop: for the cost to be stored, a webhook sent and the limit raised.
NOTICE_SECONDS = 60
# Longer than it usually takes to load a model or save a checkpoint.
IDLE_GPU_SECONDS = 300

RECENT = timedelta(days=3)
LONG_WAIT = timedelta(minutes=10)
MOST_ENDED = 6
_UNSOUND = {
    "evidence_mismatch": "Its saved evidence did not pass the check, so it has no verdict.",
    "missing_evidence": "Some of its evidence is missing, so it has no verdict.",
    "held_out_leak": "It trained on a held-out task, so it has no verdict.",
}


@dataclass(frozen=True)
class Flag:
    code: Literal["silent", "not_finite", "near_limit", "idle_gpu"]
    message: str


def flags_of(run: Run) -> list[Flag]:
    """Reads only the run's own columns, so a list can call it for every row."""
    return [flag for flag in (_silent(run), _not_finite(run), _near_limit(run), _idle_gpu(run)) if flag]


def _silent(run: Run) -> Flag | None:
    heard = run.last_heard_at or run.started_at
    if run.status != Status.RUNNING or heard is None:
        return None
    silence = timezone.now() - heard
    if silence < timedelta(seconds=settings.SILENT_SECONDS):
        return None
    return Flag("silent", f"No log line or event for {max(silence // timedelta(minutes=1), 1)} min.")


def _not_finite(run: Run) -> Flag | None:
    return Flag("not_finite", f"The run reported NaN or infinity for {run.not_finite}.") if run.not_finite else None


def _idle_gpu(run: Run) -> Flag | None:
    if run.status != Status.RUNNING or (seconds := run.gpu_idle_seconds or 0) < IDLE_GPU_SECONDS:
        return None
    price = f", and the run costs ${money_text(run.price_per_hour)} an hour" if run.price_per_hour else ""
    return Flag("idle_gpu", f"One of its GPUs has been idle for {seconds // 60:,.0f} min{price}.")


def _near_limit(run: Run) -> Flag | None:
    if run.status != Status.RUNNING or run.started_at is None:
        return None
    # The stop begins this long before a limit, and no higher limit can take it back.
    stop_seconds = (run.grace_seconds or 0) + KILL_MARGIN_SECONDS
    soon = f"The job is asked to stop {stop_seconds:,} seconds before it, so that it can save."
    if run.cost and run.spending_limit:
        spent = f"${money_text(run.cost)} of the ${money_text(run.spending_limit)} limit is spent."
        if run.cost >= NEAR_LIMIT * run.spending_limit:
            return Flag("near_limit", spent)
        if run.spending_limit - run.cost <= cost_of(stop_seconds + NOTICE_SECONDS, run.price_per_hour or Decimal(0)):
            return Flag("near_limit", f"{spent} {soon}")
    if run.time_limit:
        elapsed = (timezone.now() - run.started_at).total_seconds()
        if elapsed >= NEAR_LIMIT * run.time_limit:
            return Flag("near_limit", f"Over {NEAR_LIMIT:.0%} of the time limit has passed.")
        if (left := run.time_limit - elapsed) <= stop_seconds + NOTICE_SECONDS:
            return Flag("near_limit", f"{left:,.0f} seconds of the time limit are left. {soon}")
    return None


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
    cut_short = Q(status=Status.STOPPED, reason__in=[*LIMIT_REASONS, StopReason.SHUTDOWN, StopReason.PREEMPTED])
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
    if run.status == Status.STOPPED and run.reason == StopReason.PREEMPTED:
        return "The scheduler took its nodes back before it could finish."
    if run.status == Status.STOPPED:
        return f"It reached its {str(run.reason).replace('_', ' ')} before it could finish."
    if run.status == Status.LOST and run.released_at is None and run.spending_limit:
        return "Its worker went silent. It holds a slot and reserved money until it is released."
    return run.reason or "It ended without a reason."
