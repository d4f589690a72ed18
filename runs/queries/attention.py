from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from statistics import mean
from typing import Literal

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from runs.models import MetricPoint, MetricSeries, Run, StepTally
from runs.protocol.spec import KILL_MARGIN_SECONDS, cost_of, money_text
from runs.protocol.vocabulary import LIMIT_REASONS, UNFINISHED, Phase, Status, StopReason
from runs.queries.access import runs_of
from teams.models import Membership

# MERGED flags.py: Signs that a run needs attention. They never change its status.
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


# MERGED attention.py: The runs that somebody should look at.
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


# MERGED health.py: Whether training has anything to learn from, judged over its latest steps.
# Each reading, and the name under which stock TRL logs the same thing.
READINGS = {
    "no_contrast_share": "frac_reward_zero_std",
    "truncation_rate": "completions/clipped_ratio",
    "completion_length": "completions/mean_length",
    "entropy": "entropy",
    "tokens_per_second": "tokens_per_second",
    "logprob_gap": "sampling/sampling_logp_difference/mean",
}
RECENT_STEPS = 10
RECENT_ATTEMPTS = 200
# A small batch often has a step or two without contrast, so fewer steps than this prove nothing.
FEWEST_STEPS = 5
NO_CONTRAST = 0.95
MOSTLY_TRUNCATED = 0.5
# In nats for each token. Rounding to 16 bits gives a few hundredths.
WIDE_GAP = 0.15


@dataclass(frozen=True)
class HealthWarning:
    code: Literal["nothing_to_learn", "mostly_truncated", "logprob_gap"]
    title: str
    message: str


@dataclass(frozen=True)
class Health:
    # The mean over the latest steps, for each reading that the job reports.
    readings: dict[str, float]
    warnings: list[HealthWarning]


def health_series(run: Run) -> dict[str, MetricSeries]:
    named = run.metric_series.filter(name__in=[*READINGS, *READINGS.values()], phase__in=["", Phase.TRAINING])
    series = {each.name: each for each in named.order_by("phase")}
    return {name: found for name, alias in READINGS.items() if (found := series.get(name) or series.get(alias))}


def health_of(run: Run, series: dict[str, MetricSeries] | None = None) -> Health:
    """`series` spares a query for a caller that already has `health_series(run)`."""
    recent = _recent_values(health_series(run) if series is None else series)
    steps = run.step_tallies.filter(phase=Phase.TRAINING).order_by("-step")[:RECENT_STEPS]
    warnings = (
        _nothing_to_learn(run, recent, [step for step in steps if step.attempts]),
        _mostly_truncated(recent.get("truncation_rate", [])),
        _wide_gap(recent.get("logprob_gap", [])),
    )
    return Health({name: mean(values) for name, values in recent.items()}, [each for each in warnings if each])


def _recent_values(series: dict[str, MetricSeries]) -> dict[str, list[float]]:
    # Each with its own bound, which the index can start from.
    ends = [Q(series=each, seq__gt=each.count - RECENT_STEPS) for each in series.values()]
    tails = MetricPoint.objects.filter(Q(Q(pk__in=[]), *ends, _connector=Q.OR))
    rows = list(tails.order_by("seq").values_list("series_id", "value"))
    return {name: [value for owner, value in rows if owner == each.id] for name, each in series.items()}


def _nothing_to_learn(run: Run, recent: dict[str, list[float]], steps: list[StepTally]) -> HealthWarning | None:
    shares = recent.get("no_contrast_share", [])
    passed, failed = sum(step.passed for step in steps), sum(step.failed for step in steps)
    if len(shares) >= FEWEST_STEPS and mean(shares) >= NO_CONTRAST:
        finding = f"In the last {len(shares)} steps, {mean(shares):.0%} of groups gave all their attempts one reward."
    elif not shares and len(steps) >= FEWEST_STEPS and bool(passed) != bool(failed) and _same_reward(steps):
        finding = f"Every graded attempt of the last {len(steps)} steps {'passed' if passed else 'failed'}."
    else:
        return None
    message = f"{finding} Updates come from differences in reward, so these steps teach next to nothing. "
    advice = _advice(passed, failed, mean(recent.get("truncation_rate") or _last_cut_off(run) or [0]))
    return HealthWarning("nothing_to_learn", "There is nothing to learn from", message + advice)


def _same_reward(steps: list[StepTally]) -> bool:
    """Partial credit can give a contrast among attempts that all fail."""
    return len({step.mean_reward and round(step.mean_reward, 9) for step in steps}) == 1


def _last_cut_off(run: Run) -> list[float]:
    """For a job that marks the replies that were cut off, and reports no rate."""
    last = run.attempts.filter(phase=Phase.TRAINING, seq__gt=run.last_seq - RECENT_ATTEMPTS)
    return [bool(grading and grading.get("truncated")) for grading in last.values_list("grading", flat=True)]


def _advice(passed: int, failed: int, cut_off: float) -> str:
    if cut_off >= MOSTLY_TRUNCATED:
        return f"{cut_off:.0%} of replies were cut off: allow longer ones."
    if failed > 9 * passed:
        return "The model almost never passes: try easier tasks or a larger model, and check the grader."
    if passed > 9 * failed:
        return "The model almost always passes: try harder tasks."
    return "Try more samples for each prompt, or a higher temperature."


def _mostly_truncated(rates: list[float]) -> HealthWarning | None:
    if len(rates) >= FEWEST_STEPS and mean(rates) >= MOSTLY_TRUNCATED:
        message = f"{mean(rates):.0%} of replies in the last {len(rates)} steps ran out of tokens before they ended."
        return HealthWarning("mostly_truncated", "Most replies are cut off", f"{message} Allow longer replies.")
    return None


def _wide_gap(gaps: list[float]) -> HealthWarning | None:
    if gaps and abs(gaps[-1]) > WIDE_GAP:
        message = (
            f"Their log-probabilities for the same tokens differ by {abs(gaps[-1]):.3g}, more than rounding explains. "
            "The sampler may be using stale weights."
        )
        return HealthWarning("logprob_gap", "The sampler and the trainer disagree", message)
    return None
