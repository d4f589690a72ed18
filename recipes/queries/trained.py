"""The adapter that a recipe's run trained, with what is needed to use it."""

from dataclasses import dataclass
from posixpath import dirname
from typing import Any

from django.db.models import QuerySet
from pydantic import ValidationError

from recipes.compile import JobRequest
from recipes.definition import Recipe
from runs.evidence.comparison import Comparison
from runs.models import Run
from runs.protocol.manifest import JobManifest
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.comparison import comparison_of
from teams.refusals import Conflict

# In the configuration of a run that merges another's adapter.
MERGES = "merges"
LONGEST_QUESTION = 2000


@dataclass(frozen=True)
class Trained:
    run: Run
    # With the settings that the launch overrode.
    recipe: Recipe
    manifest: JobManifest
    # The adapter's folder among the outputs, and the hash of its weights.
    folder: str
    sha256: str
    comparison: Comparison
    # A task that it was trained on. A held-out one would spread with every copy of the card.
    question: str | None


def trained_by(run: Run) -> Trained | None:
    """The manifest may be a stranger's, so all of it is validated."""
    stored: dict[str, Any] | None = run.evidence.manifest if hasattr(run, "evidence") else None
    if not (stored and stored.get("adapter")):
        return None
    try:
        manifest = JobManifest.model_validate(stored)
        recipe = JobRequest.model_validate({name: stored[name] for name in ("recipe", "mode", "settings")}).tuned_recipe
    except ValidationError:
        return None
    adapter = manifest.adapter
    if adapter is None or not run.outputs.filter(path=adapter.path, sha256=adapter.sha256).exists():
        return None
    comparison = Comparison.model_validate(comparison_of(run))
    return Trained(run, recipe, manifest, dirname(adapter.path), adapter.sha256, comparison, _question(run))


def get_trained(run: Run) -> Trained:
    if trained := trained_by(run):
        return trained
    raise Conflict(f"{run.name} has no adapter from a recipe's finished training. `heldout pull` fetches its outputs.")


def merges_of(run: Run) -> QuerySet[Run]:
    return run.team.runs.filter(kind=RunKind.CUSTOM, config__contains={MERGES: str(run.id)}).order_by("-created_at")


def _question(run: Run) -> str | None:
    attempts = run.attempts.filter(phase=Phase.TRAINING, has_trace=True).order_by("seq")
    asked = attempts.values_list("trace__content__input", flat=True).first()
    return asked if isinstance(asked, str) and len(asked) <= LONGEST_QUESTION else None
