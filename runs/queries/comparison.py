from typing import Any

from runs.evidence.comparison import Comparison, Trust, Unavailable
from runs.evidence.wording import unavailable
from runs.models import Run
from runs.protocol.vocabulary import RunKind, Status


def original_trust(run: Run) -> Trust | None:
    """Of an imported run that succeeded and passes its check: the trust that its own console gave it."""
    if run.kind != RunKind.IMPORTED or run.status != Status.SUCCEEDED or run.evidence.comparison["trust"] is None:
        return None
    return "verified" if run.provenance.get("imported_kind") == RunKind.MANAGED else "self_reported"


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
