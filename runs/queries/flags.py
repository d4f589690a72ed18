"""Signs that a run needs attention. They never change its status."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Literal

from django.conf import settings
from django.utils import timezone

from runs.models import Run
from runs.protocol.billing import KILL_MARGIN_SECONDS, cost_of, money_text
from runs.protocol.vocabulary import Status

NEAR_LIMIT = Decimal("0.8")
# The least time from the warning to the stop: for the cost to be stored, a webhook sent and the limit raised.
NOTICE_SECONDS = 60


@dataclass(frozen=True)
class Flag:
    code: Literal["silent", "not_finite", "near_limit"]
    message: str


def flags_of(run: Run) -> list[Flag]:
    """Reads only the run's own columns, so a list can call it for every row."""
    return [flag for flag in (_silent(run), _not_finite(run), _near_limit(run)) if flag]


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
