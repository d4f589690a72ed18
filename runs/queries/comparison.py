from typing import Any

from runs.evidence.comparison import Comparison, Trust, Unavailable
from runs.evidence.wording import unavailable
from runs.models import Evidence, Run
from runs.protocol.vocabulary import RunKind, Status


def comparison_of(run: Run) -> dict[str, Any]:
    """As of the latest evidence check, in the shape that the API returns."""
    if hasattr(run, "evidence"):
        # Postgres keeps keys in an order of its own, and a reader wants the verdict first.
        return Comparison.model_validate(run.evidence.comparison).model_dump(mode="json")
    if run.status == Status.SUCCEEDED:
        detail = "The run has ended. Its evidence is checked once it is all stored. A large run takes minutes."
    else:
        detail = f"This run's status is {run.status}."
    trust: Trust | None = None if run.kind == RunKind.MANAGED else "self_reported"
    return unavailable(Unavailable("not_finished", detail), trust).model_dump(mode="json")


def other_scorings(run: Run) -> int | None:
    """The team's other runs on these held-out tasks. Later ones count too: this may be the best of them."""
    if not (hasattr(run, "evidence") and run.evidence.task_sample):
        return None
    others = Evidence.objects.filter(run__team_id=run.team_id).exclude(run=run)
    return others.exclude(run__kind=RunKind.IMPORTED).filter(task_sample__has_any_keys=run.evidence.task_sample).count()
