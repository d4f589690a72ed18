"""Whether training has anything to learn from, judged over its latest steps."""

from dataclasses import dataclass
from statistics import mean
from typing import Literal

from django.db.models import Q

from runs.models import MetricPoint, MetricSeries, Run, StepTally
from runs.protocol.vocabulary import Phase

# Each reading, and the name under which stock TRL logs the same thing.
READINGS = {
    "no_contrast_share": "frac_reward_zero_std",
    "truncation_rate": "completions/clipped_ratio",
    "completion_length": "completions/mean_length",
    "entropy": "entropy",
    "tokens_per_second": "tokens_per_second",
    "logprob_gap": "sampling/sampling_logp_difference/mean",
    **{name: name for name in ("staleness", "trainer_idle_share", "sampler_idle_share")},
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
    # TRL's names have a prefix in TensorBoard's files.
    names = {name: (name, alias, f"train/{alias}") for name, alias in READINGS.items()}
    named = run.metric_series.filter(name__in=set().union(*names.values()), phase__in=["", Phase.TRAINING])
    series = {each.name: each for each in named.order_by("phase")}
    return {name: found for name in names if (found := next(filter(None, map(series.get, names[name])), None))}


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
    if (run.algorithm_label or "").endswith("Distillation"):
        return None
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
