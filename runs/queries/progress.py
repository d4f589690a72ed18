"""How far a run has got in each phase, and how long it still needs."""

from dataclasses import dataclass

from runs.models import PhaseTally, Run
from runs.protocol.vocabulary import MAIN_PHASES, Phase, Status

# Attempts arrive in bursts, so a rate measured over less than this is mostly noise.
STEADY_SECONDS = 10


@dataclass(frozen=True)
class PhaseProgress:
    phase: Phase
    # None until the phase reports something.
    tally: PhaseTally | None
    # The recipe's plan, or the launch's task target.
    planned: int | None

    @property
    def done(self) -> int:
        return self.tally.attempts if self.tally else 0

    @property
    def share(self) -> float | None:
        return min(self.done / self.planned, 1) if self.planned else None


def progress_of(run: Run) -> list[PhaseProgress]:
    """The phases in order. With its tallies prefetched, only a resumed recipe makes a query."""
    tallies = tallies_of(run)
    phases = (phase for phase in Phase if phase in MAIN_PHASES or phase in tallies)
    return [PhaseProgress(phase, tallies.get(phase), _planned(run, phase)) for phase in phases]


def main_progress(run: Run) -> list[PhaseProgress]:
    """Validation comes between training steps, so it says nothing of how far a run has got."""
    return [each for each in progress_of(run) if each.phase in MAIN_PHASES]


def attempts_done(phases: list[PhaseProgress]) -> int:
    return sum(each.tally.attempts + each.tally.earlier_attempts for each in phases if each.tally)


def tallies_of(run: Run) -> dict[str, PhaseTally]:
    """Of each phase that has reported."""
    return {tally.phase: tally for tally in run.phase_tallies.all()}


def _planned(run: Run, phase: Phase) -> int | None:
    planned = run.plan.get(phase, run.task_target if phase in MAIN_PHASES else None)
    if phase == Phase.TRAINING and phase in run.plan and run.parent_id and run.final_step:
        # A resumed recipe takes only the steps after its checkpoint.
        first = run.step_tallies.filter(phase=phase).order_by("step").values_list("step", flat=True).first() or 1
        return planned * (run.final_step - first + 1) // run.final_step
    return planned


def seconds_left(run: Run) -> float | None:
    """From each phase's own pace once it has one, and from the launch's estimate until then."""
    if run.status != Status.RUNNING:
        return None
    phases = main_progress(run)
    current = max((index for index, each in enumerate(phases) if each.tally), default=0)
    # A task target says nothing about phases that have not begun.
    ahead = [each for each in phases[current + 1 :] if each.phase in run.plan]
    parts = [_phase_seconds_left(each, run.estimate.get(each.phase)) for each in (phases[current], *ahead)]
    return None if None in parts else sum(part or 0 for part in parts)


def _phase_seconds_left(progress: PhaseProgress, estimate: float | None) -> float | None:
    if progress.share is None:
        return None
    tally = progress.tally
    if tally and tally.first_at and tally.last_at and progress.share > 0:
        elapsed = (tally.last_at - tally.first_at).total_seconds()
        if elapsed >= STEADY_SECONDS:
            return elapsed * (1 - progress.share) / progress.share
    return None if estimate is None else estimate * (1 - progress.share)
