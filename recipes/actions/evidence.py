"""Evidence as pages and the API ask for it: sealed if that is due, and looked at again before it is shown."""

from recipes.actions.conclude import conclude, conclude_if_quick
from recipes.queries.controls import ControlsSummary, arms_of, controls_of
from recipes.regrade import regrader
from runs.actions.evidence.check import glance
from runs.models import Run


def seal_if_due(run: Run, *, patient: bool = True) -> Run:
    """A script that asks the moment its run has ended gets its evidence. A page does not wait for a large run."""
    if run.ingested_at and not hasattr(run, "evidence"):
        (conclude if patient else conclude_if_quick)(run.id)
        run.refresh_from_db()
    return run


def checked(run: Run, *, patient: bool = True) -> Run:
    glance(seal_if_due(run, patient=patient), regrader)
    return run


def checked_controls(run: Run) -> ControlsSummary | None:
    arms = arms_of(run)
    for arm in arms:
        checked(arm.run)
    return controls_of(arms)
