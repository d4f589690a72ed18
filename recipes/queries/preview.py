"""What a launch would do, cost and be refused for, with nothing saved."""

from dataclasses import dataclass, field
from decimal import Decimal

from recipes.plans import plan_launch
from recipes.plans.plan import Estimate, Plan
from recipes.queries.memory import MemoryReview, review_memory
from recipes.requests import parse_launch
from runs.evidence.looks import detectable_effect, level_at
from runs.evidence.mix import count_tests
from runs.protocol.spec import seconds_bought
from runs.queries.looks import looks_before
from runs.queries.spending import blockers
from runs.queries.workers import online_workers, waiting_for
from teams.models import Membership
from teams.refusals import Forbidden, Refused

CHANGED_SHARE = 0.2


@dataclass(frozen=True)
class DetectableEffect:
    tasks: int
    # None when no gain, however large, can be detected with so few tasks.
    difference: float | None
    power: float = 0.8
    changed_share: float = CHANGED_SHARE
    # Which look at these tasks the launch's last run would be.
    look: int = 1
    # Those that share the look's level, where there are several environments.
    tests: int = 1

    @property
    def assumption(self) -> str:
        power = f"With {self.power:.0%} power, assuming that {self.changed_share:.0%} of tasks change outcome."
        if self.look > 1:
            power += f" This is up to look {self.look:,} at these tasks, with the level {level_at(self.look):.3g}."
        return power + f" {self.tests} tests share the level." * (self.tests > 1)


@dataclass(frozen=True)
class Preview:
    blockers: list[Refused]
    notes: list[str] = field(default_factory=list)
    estimate: Estimate | None = None
    detectable_effect: DetectableEffect | None = None
    # What the launch would reserve, over all its runs.
    reserves: Decimal | None = None
    waiting_for: str | None = None
    memory: MemoryReview | None = None


def preview(member: Membership, body: object, changed_share: float = CHANGED_SHARE) -> Preview:
    """Everything that a launch would refuse, bad fields included, comes back as blockers. Nothing is saved."""
    try:
        plan = plan_launch(member, parse_launch(body))
    except Refused as refusal:
        return Preview(refusal.problems)
    problems = [*plan.problems, *blockers(member, plan.runs)]
    if not member.can_launch:
        problems.append(Forbidden("A viewer can plan a run, but not launch it."))
    first, jobs = plan.runs[0], [each.job for each in plan.managed if not each.is_qualification]
    limits = [run.spending_limit for run in plan.runs if run.spending_limit]
    return Preview(
        blockers=problems,
        notes=plan.notes,
        estimate=plan.estimate,
        detectable_effect=_effect(member, plan, changed_share),
        reserves=sum(limits, Decimal(0)) if limits else None,
        waiting_for=waiting_for(first) if first.spec and not (problems or first.waits_for_id) else None,
        memory=review_memory(jobs, first.specification.cluster) if jobs else None,
    )


def _effect(member: Membership, plan: Plan, changed_share: float) -> DetectableEffect | None:
    tasks, tests = plan.compared_tasks, 1
    if job := plan.compared:
        counts, guards = job.task_counts(), {each.name for each in job.recipe.guards}
        pooled = [count for name, count in counts.items() if name not in guards]
        tasks, tests = sum(pooled), count_tests(counts.values(), len(pooled))
    if not tasks:
        return None
    look = looks_before(member.team, plan.runs) + 1
    difference = detectable_effect(tasks, changed_share, look, tests)
    return DetectableEffect(tasks, difference, changed_share=changed_share, look=look, tests=tests)


@dataclass(frozen=True)
class Allowance:
    """How long the planned limit lasts on the cluster, or else on the most expensive worker that is online."""

    seconds: float
    price_per_hour: Decimal


def allowance_of(limit: Decimal | None, cluster: str | None, gpus: int, nodes: int) -> Allowance | None:
    if not limit:
        return None
    price = max((worker.price_for(gpus, nodes) for worker in online_workers(cluster)), default=Decimal(0))
    seconds = seconds_bought(limit, price)
    return Allowance(float(seconds), price) if seconds else None
