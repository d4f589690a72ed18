"""A sweep's runs and their scores on the validation tasks."""

import math
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from uuid import UUID

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404

from recipes.compile import JobRequest
from recipes.definition import LABELS
from recipes.models import ManagedRun, Sweep
from runs.models import PhaseTally, Run
from runs.protocol.vocabulary import LIMIT_REASONS, Phase, RunKind, Status
from runs.queries.clusters import successor_of
from runs.queries.comparison import comparison_of
from teams.models import Membership


@dataclass(frozen=True)
class SweepRun:
    """The latest run of a sweep's baseline, arm or winner."""

    run: Run
    job: JobRequest

    @property
    def is_settled(self) -> bool:
        """A lost run may never be heard from again, so nothing waits for it."""
        return bool(self.run.concluded_at) or self.run.status == Status.LOST

    @cached_property
    def validation(self) -> PhaseTally | None:
        """None unless it succeeded and its evidence passed the check."""
        if self.run.status != Status.SUCCEEDED or comparison_of(self.run)["trust"] != "verified":
            return None
        phase = Phase.EVALUATION if self.job.trains else Phase.BASELINE
        tallies = (tally for tally in self.run.phase_tallies.all() if tally.phase == phase)
        return next((tally for tally in tallies if tally.attempts > tally.errors), None)

    @property
    def sort_key(self) -> tuple[float, float]:
        """An error counts against the arm here, so that none can win by what is missing."""
        score = self.validation
        if score is None:
            return -math.inf, -math.inf
        return score.passed / score.attempts, -math.inf if score.mean_reward is None else score.mean_reward

    @property
    def absence(self) -> str | None:
        """Why a run that has ended has no score."""
        if self.validation or not self.is_settled:
            return None
        if self.run.status == Status.SUCCEEDED:
            own = comparison_of(self.run)
            return "Every validation attempt was an error." if own["trust"] else own["detail"]
        if self.run.status == Status.STOPPED:
            return "It was stopped at its limit." if self.run.reason in LIMIT_REASONS else "It was stopped."
        return self.run.reason or f"Its status is {self.run.status}."


@dataclass(frozen=True)
class Standings:
    sweep: Sweep
    baseline: SweepRun
    # In the order of the launch's values.
    arms: list[SweepRun]
    winner: SweepRun
    # Resumed ones too.
    runs: list[Run]

    @property
    def status(self) -> str:
        return self.winner.run.status if all(run.is_finished for run in self.runs) else "running"

    @property
    def varied(self) -> list[str]:
        return [name for name in LABELS if len({arm.job.settings.overrides.get(name) for arm in self.arms}) > 1]

    @property
    def cost(self) -> Decimal:
        return sum((run.cost or Decimal(0) for run in self.runs), Decimal(0))

    @property
    def spending_limit(self) -> Decimal:
        """The launch's, and what has been granted since by raising a limit or resuming a run."""
        # A run that resumed by itself was granted nothing new.
        passed_on = {successor_of(run) for run in self.runs}
        return sum((run.spending_limit or Decimal(0) for run in self.runs if run.id not in passed_on), Decimal(0))


def sweeps_of(member: Membership) -> QuerySet[Sweep]:
    return member.team.sweeps.order_by("-created_at")


def get_sweep(member: Membership, sweep_id: UUID) -> Sweep:
    return get_object_or_404(member.team.sweeps, pk=sweep_id)


def part_in_sweep(run: Run) -> ManagedRun | None:
    if run.kind != RunKind.MANAGED:
        return None
    return ManagedRun.objects.filter(run=run, sweep__isnull=False).first()


def standings_of(sweep: Sweep) -> Standings:
    rows = sweep.parts.select_related("run__evidence").prefetch_related("run__phase_tallies")
    parts = [SweepRun(managed.run, managed.job) for managed in rows.order_by("run__created_at")]
    by_role = {part.job.settings.sweep: part for part in parts}
    arms: dict[str, SweepRun] = {}
    for part in (part for part in parts if part.job.settings.sweep == "arm"):
        key = repr(sorted(part.job.settings.overrides.items()))
        if key not in arms or arms[key].run.status != Status.SUCCEEDED:
            arms[key] = part
    return Standings(sweep, by_role["baseline"], list(arms.values()), by_role["winner"], [part.run for part in parts])
