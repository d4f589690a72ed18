"""What a launch's controls say: the spread over training seeds, and the real arm against random rewards."""

from statistics import fmean, stdev
from uuid import UUID

from pydantic import BaseModel

from recipes.models import Arm, ManagedRun
from runs.evidence.comparison import Comparison, Verdict
from runs.evidence.statistics import t_interval
from runs.models import Run
from runs.protocol.vocabulary import Status
from runs.queries.between import compare_runs
from runs.queries.comparison import comparison_of


class ArmRun(BaseModel):
    run: UUID
    name: str
    arm: Arm
    seed: int
    status: Status
    verdict: Verdict
    difference: float | None
    interval: tuple[float, float] | None


class Spread(BaseModel):
    """Over the seeds that have a difference. The interval is Student's, with the seed as the unit."""

    launched: int
    counted: int
    improved: int
    mean: float | None = None
    standard_deviation: float | None = None
    lowest: float | None = None
    highest: float | None = None
    interval: tuple[float, float] | None = None


class RandomRewards(BaseModel):
    control: UUID
    real: UUID
    # Its baseline is the control's evaluation, and its evaluation is the real arm's.
    comparison: Comparison


class ControlsSummary(BaseModel):
    runs: list[ArmRun]
    seeds: Spread | None
    random_rewards: RandomRewards | None


def arms_of(run: Run) -> list[ManagedRun]:
    """One run for each arm and seed of the run's launch: the first that succeeded, else the latest resumption."""
    group = ManagedRun.objects.filter(run=run).values_list("group", flat=True).first()
    if group is None:
        return []
    arms: dict[tuple[str, int], ManagedRun] = {}
    for managed in ManagedRun.objects.filter(group=group).select_related("run__evidence").order_by("run__created_at"):
        earlier = arms.get((managed.arm, managed.seed))
        if earlier is None or earlier.run.status != Status.SUCCEEDED:
            arms[managed.arm, managed.seed] = managed
    return list(arms.values())


def controls_of(arms: list[ManagedRun]) -> ControlsSummary | None:
    if not arms:
        return None
    rows = [_row(managed) for managed in arms]
    real = [row for row in rows if row.arm == Arm.REAL]
    return ControlsSummary(
        runs=rows, seeds=_spread(real) if len(real) > 1 else None, random_rewards=_against_random(arms)
    )


def _row(managed: ManagedRun) -> ArmRun:
    run, comparison = managed.run, comparison_of(managed.run)
    facts = {"run": run.id, "name": run.name, "status": run.status, "arm": managed.arm, "seed": managed.seed}
    return ArmRun.model_validate(facts | {name: comparison[name] for name in ("verdict", "difference", "interval")})


def _spread(rows: list[ArmRun]) -> Spread:
    found = [row.difference for row in rows if row.difference is not None]
    spread = Spread(launched=len(rows), counted=len(found), improved=sum(row.verdict == "improved" for row in rows))
    if len(found) > 1:
        spread.mean, spread.standard_deviation, spread.interval = fmean(found), stdev(found), t_interval(found)
        spread.lowest, spread.highest = min(found), max(found)
    return spread


def _against_random(arms: list[ManagedRun]) -> RandomRewards | None:
    control = next((each for each in arms if each.arm == Arm.RANDOM_REWARDS), None)
    real = control and next((each for each in arms if (each.arm, each.seed) == (Arm.REAL, control.seed)), None)
    if control is None or real is None:
        return None
    return RandomRewards(
        control=control.run_id, real=real.run_id, comparison=compare_runs(control.run, real.run).comparison
    )
