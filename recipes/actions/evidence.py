"""Evidence as pages and the API ask for it: sealed if that is due, and looked at again before it is shown."""

from recipes.actions.conclude import conclude
from recipes.queries.controls import ControlsSummary, arms_of, controls_of
from recipes.regrade import regrader
from runs.actions.evidence.check import glance
from runs.models import Run


def seal_if_due(run: Run) -> Run:
    """A script that asks the moment its run has ended need not wait for the worker to seal it, unless it is large."""
    if run.ingested_at and not hasattr(run, "evidence"):
        conclude(run.id)
        run.refresh_from_db()
    return run


def checked(run: Run) -> Run:
    glance(seal_if_due(run), regrader)
    return run


def checked_controls(run: Run) -> ControlsSummary | None:
    arms = arms_of(run)
    for arm in arms:
        checked(arm.run)
    return controls_of(arms)
