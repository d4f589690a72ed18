"""The attempts of one group, one task across training, and the reward's parts by step."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from django.db.models import Case, Count, F, Q, QuerySet, Sum, When
from django.http import Http404

from runs.models import Attempt, Run
from runs.models.attempt import Rates
from runs.protocol.vocabulary import Outcome, Phase
from runs.queries.metrics import step_buckets
from runs.queries.results import AnyOf
from runs.queries.texts import exchanges_of, with_texts

# A group is what has one `group` at one step. Where none is named, it is a step's attempts at one task.
IS_GROUPED = Q(group__isnull=False) | Q(step__isnull=False)
GROUP_KEY = {
    **{f"its_{name}": F(name) for name in ("step", "group")},
    **{f"its_{name}": Case(When(group=None, then=name)) for name in ("task_id", "environment", "harness")},
}
MOST_MEMBERS = 128
REPLY_CHARACTERS = 20_000
# What TRL adds to a group's standard deviation before it divides by it.
EPSILON = 1e-4
MOST_VISITS = 400
_REWARDED = Q(reward__isnull=False) & ~Q(outcome=Outcome.ERROR)


@dataclass(frozen=True)
class Member:
    attempt: Attempt
    # The last one.
    reply: str | None
    # The reward less the group's mean, and that over its standard deviation. A trainer may use either.
    advantage: float | None
    scaled_advantage: float | None
    # It failed, and got more than one that passed.
    outranks_a_pass: bool


@dataclass(frozen=True)
class Group:
    size: int
    rewarded: int
    mean_reward: float | None
    reward_std: float | None
    # The highest reward first.
    members: list[Member]


def group_of(attempt: Attempt) -> QuerySet[Attempt]:
    same = ("group",) if attempt.group else ("group", "task_id", "environment", "harness")
    return Attempt.objects.filter(**{name: getattr(attempt, name) for name in ("run_id", "phase", "step", *same)})


def side_by_side(run: Run, attempt: Attempt) -> Group:
    group = group_of(attempt)
    results: list[Any] = list(group.filter(_REWARDED).values_list("reward", "outcome"))
    rewards = [reward for reward, _ in results]
    mean, spread = fmean(rewards) if rewards else None, stdev(rewards) if len(rewards) > 1 else None
    lowest_pass = min((reward for reward, outcome in results if outcome == Outcome.PASSED), default=None)
    ranked = group.order_by(Case(When(_REWARDED, then="reward")).desc(nulls_last=True), "seq")
    shown = with_texts(run, list(ranked[:MOST_MEMBERS]))
    exchanges = exchanges_of(run, (each.seq for each in shown), REPLY_CHARACTERS)

    def member(each: Attempt) -> Member:
        reply = exchanges[each.seq].reply if each.seq in exchanges else None
        if each.reward is None or each.outcome == Outcome.ERROR or mean is None or spread is None:
            return Member(each, reply, None, None, False)
        # The mean of equal rewards may differ from them in its last bit.
        advantage = each.reward - mean if spread else 0.0
        outranks = each.outcome == Outcome.FAILED and lowest_pass is not None and each.reward > lowest_pass
        return Member(each, reply, advantage, advantage / (spread + EPSILON), outranks)

    return Group(group.count(), len(rewards), mean, spread, list(map(member, shown)))


@dataclass
class Visit(Rates):
    """A task's attempts at one step of one phase."""

    phase: str
    step: int | None
    attempts: int
    passed: int
    failed: int
    errors: int
    rewarded: int
    reward_sum: float
    # Its attempt with the highest reward, and how that one's reply begins.
    seq: int
    reply: str | None = None


@dataclass(frozen=True)
class TaskHistory:
    task_id: str
    environment: str | None
    task: str | None
    expected: str | None
    # Of all visits. With more than `MOST_VISITS`, those of training are evenly thinned.
    count: int
    visits: list[Visit]


def task_history(run: Run, task_id: str, environment: str | None) -> TaskHistory:
    """One id in two environments is two tasks. Without an environment, it is that of the id's first attempt."""
    attempts = run.attempts.filter(task_id=task_id)
    if not (first := (attempts.filter(environment=environment) if environment else attempts).order_by("seq").first()):
        raise Http404("This run has no attempt at that task.")
    attempts = attempts.filter(environment=first.environment)
    counted = {"passed": Outcome.PASSED, "failed": Outcome.FAILED, "errors": Outcome.ERROR}
    sums: Any = attempts.values("phase", "step").annotate(
        attempts=Count("seq"),
        **{name: Count("seq", filter=Q(outcome=outcome)) for name, outcome in counted.items()},
        rewarded=Count("seq", filter=_REWARDED),
        reward_sum=Sum("reward", filter=_REWARDED, default=0),
    )
    ranked = attempts.order_by("phase", "step", F("reward").desc(nulls_last=True), "-outcome", "seq")
    best = {
        (phase, step): seq for phase, step, seq in ranked.distinct("phase", "step").values_list("phase", "step", "seq")
    }
    visits = [Visit(**row, seq=best[key]) for row in sums if (key := (row["phase"], row["step"])) in best]
    phases = list(Phase)
    visits.sort(
        key=lambda each: (each.phase != Phase.BASELINE, each.step is None, each.step, phases.index(Phase(each.phase)))
    )
    stride = len(visits) // MOST_VISITS + 1
    shown = [
        each for at, each in enumerate(visits, 1 - len(visits)) if at % stride == 0 or each.phase == Phase.BASELINE
    ]
    exchanges = exchanges_of(run, (each.seq for each in shown))
    for each in shown:
        each.reply = exchanges[each.seq].reply if each.seq in exchanges else None
    described = attempts.exclude(outcome=None).order_by("seq").first() or first
    expected = (described.grading or {}).get("expected")
    return TaskHistory(task_id, first.environment, task_text(run, described), expected, len(visits), shown)


def task_text(run: Run, attempt: Attempt) -> str | None:
    traced = exchanges_of(run, [attempt.seq], REPLY_CHARACTERS).get(attempt.seq)
    return (attempt.grading or {}).get("task") or (traced and traced.task) or None


@dataclass(frozen=True)
class PartCurve:
    name: str
    phase: str
    # Each step with the mean score there.
    points: list[tuple[int, float]]


def part_curves(run: Run) -> list[PartCurve]:
    """A long run's are of the steps at which its reward curve has a point."""
    tallies = run.part_tallies.filter(AnyOf(F("step"), list({bucket.step for bucket in step_buckets(run)})))
    lines = defaultdict(list)
    for name, phase, step, total, count in tallies.order_by("step").values_list(
        "name", "phase", "step", "total", "count"
    ):
        lines[name, phase].append((step, total / count))
    return [PartCurve(name, phase, points) for (name, phase), points in sorted(lines.items())]
