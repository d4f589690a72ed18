"""The weights that a run left: the adapter that a recipe trained, and the checkpoints among any run's outputs."""

from contextlib import suppress
from dataclasses import dataclass
from posixpath import basename, dirname, normpath
from typing import Any
from uuid import UUID

from django.core.files.storage import default_storage
from django.db.models import QuerySet
from pydantic import BaseModel, ValidationError

from heldout.files import UNFINISHED_FOLDER
from recipes.compile import ADAPTER_CONFIG, JobRequest, Kind, NotACheckpoint, is_loaded, kind_of
from recipes.definition import Recipe
from runs.evidence.comparison import Comparison
from runs.models import Output, Run
from runs.protocol.manifest import JobManifest
from runs.protocol.vocabulary import Phase, RunKind
from runs.queries.access import runs_of
from runs.queries.comparison import comparison_of
from teams.models import Membership
from teams.refusals import Conflict, Refused

# In the configuration of a run that merges another's adapter.
MERGES = "merges"
MAX_QUESTION_CHARACTERS = 2000

MAX_CONFIG_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Trained:
    run: Run
    # With the settings that the launch overrode.
    recipe: Recipe
    manifest: JobManifest
    # The adapter's or the model's folder among the outputs, and the hash of its weights.
    folder: str
    sha256: str
    comparison: Comparison
    # A task that it was trained on. A held-out one would spread with every copy of the card.
    question: str | None

    @property
    def is_whole(self) -> bool:
        """A model from full fine-tuning, and no adapter."""
        return self.recipe.trainer.method == "full"

    def require_sound_evidence(self) -> None:
        if self.comparison.reason in ("missing_evidence", "evidence_mismatch"):
            weights = self.recipe.trainer.weights_folder
            raise Conflict(f"The {weights}'s evidence has not passed the check. {self.comparison.detail}")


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


def why_not_continued(trained_with: str, method: str) -> str | None:
    if (trained_with == "full") == (method == "full"):
        return None
    if trained_with == "full":
        return "The run to continue trained a whole model, so the method must be full."
    return "The run to continue trained an adapter, so the method must be lora or qlora."


def merges_of(run: Run) -> QuerySet[Run]:
    return run.team.runs.filter(kind=RunKind.CUSTOM, config__contains={MERGES: str(run.id)}).order_by("-created_at")


def _question(run: Run) -> str | None:
    attempts = run.attempts.filter(phase=Phase.TRAINING, has_trace=True).order_by("seq")
    asked = attempts.values_list("trace__content__input", flat=True).first()
    return asked if isinstance(asked, str) and len(asked) <= MAX_QUESTION_CHARACTERS else None


class _AdapterConfig(BaseModel):
    base_model_name_or_path: str
    revision: str | None = None


@dataclass(frozen=True)
class StoredCheckpoint:
    # Its folder among the outputs. Empty for the top.
    path: str
    kind: Kind
    size: int


def has_weights(run: Run) -> bool:
    return run.ingested_at is not None and run.outputs.filter(path__endswith=".safetensors").exists()


def checkpoints_of(run: Run) -> list[StoredCheckpoint]:
    """The shallowest first, since a trainer saves its last weights above its earlier ones."""
    found = []
    for path, outputs in _by_folder(run).items():
        with suppress(NotACheckpoint):
            size = sum(output.size for name, output in outputs.items() if is_loaded(name))
            found.append(StoredCheckpoint(path, kind_of(outputs), size))
    return sorted(found, key=lambda each: (each.path.count("/"), len(each.path), each.path))


def stated_base(run: Run, folder: str) -> str | None:
    """What an adapter says it was trained on, to fill a form with: a model on the hub, or another of the outputs."""
    config = outputs_in(run, folder).get(ADAPTER_CONFIG)
    if config is None or config.size > MAX_CONFIG_BYTES:
        return None
    try:
        with default_storage.open(config.key) as stored:
            stated = _AdapterConfig.model_validate_json(stored.read())
    except (FileNotFoundError, ValidationError):
        return None
    if outputs_in(run, stated.base_model_name_or_path):
        return f"run:{run.id}/{stated.base_model_name_or_path}"
    return "@".join(filter(None, (stated.base_model_name_or_path, stated.revision)))


def outputs_in(run: Run, folder: str) -> dict[str, Output]:
    """The folder's files by name, without those of its subfolders."""
    tidy = normpath(folder).strip("/")
    return _by_folder(run).get("" if tidy == "." else tidy, {})


def _by_folder(run: Run) -> dict[str, dict[str, Output]]:
    folders: dict[str, dict[str, Output]] = {}
    for output in run.outputs.exclude(path__startswith=UNFINISHED_FOLDER):
        folders.setdefault(dirname(output.path), {})[basename(output.path)] = output
    return folders


def ended_run(member: Membership, run_id: UUID | str | None, field: str, wanted: str = "outputs") -> Run:
    """The run that a body's `field` names, once what is `wanted` of it can no longer change."""
    try:
        run = runs_of(member).filter(pk=UUID(str(run_id))).first()
    except ValueError:
        run = None
    if run is None:
        raise Refused(f"The team has no run {run_id}.", field)
    if run.ingested_at is None:
        raise Conflict(f"{run.name} has not ended, so its {wanted} may still change.", field)
    return run
