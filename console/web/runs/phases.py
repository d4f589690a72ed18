"""The overview's card for each phase."""

from dataclasses import dataclass

from runs.models import PhaseTally, Run
from runs.protocol.vocabulary import Phase, RunKind, Status
from runs.queries.progress import PhaseProgress, progress_of


@dataclass(frozen=True)
class PhaseCard:
    run: Run
    progress: PhaseProgress
    # The phase that is reporting now.
    active: bool

    @property
    def absence(self) -> str:
        """Why there are no figures, when there are none."""
        return _absence(self.run, self.progress.phase)


def phase_cards(run: Run, tallies: list[PhaseTally] | None = None) -> list[PhaseCard]:
    """None at all for a program that reports no attempts, which the page says in one sentence instead of three."""
    phases = progress_of(run, tallies)
    heard = {each.phase: each.tally.last_at or each.tally.first_at or run.created_at for each in phases if each.tally}
    if not (heard or run.plan):
        return []
    latest = max(reversed(heard), key=heard.__getitem__, default=None) if not run.is_finished else None
    return [PhaseCard(run, each, each.phase == latest) for each in phases]


def _absence(run: Run, phase: Phase) -> str:
    if run.kind != RunKind.MANAGED:
        return f"The program reported no {phase} attempts." if run.is_finished else f"No {phase} attempts so far."
    if phase not in run.plan:
        scored = "a checkpoint that was trained elsewhere" if Phase.EVALUATION in run.plan else "only the base model"
        return f"Not part of this run, which evaluates {scored}."
    if run.parent_id and run.status == Status.SUCCEEDED:
        return "Completed by the run that this one resumes."
    if run.is_finished:
        return "The run ended before this phase."
    if phase == Phase.TRAINING and run.specification.job["recipe"].get("warm_start"):
        return "Starts after the warm start, which the log follows step by step."
    starting = run.status == Status.RUNNING and phase == Phase.BASELINE
    return "Starts once the model has loaded." if starting else "Not started yet."
