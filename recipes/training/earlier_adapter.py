"""A recipe's model may be a base model with an earlier run's adapter. The baseline is scored with it."""

from pydantic import ValidationError

from recipes.definition import StartingAdapter
from recipes.training.checkpoints import ADAPTER, ADAPTER_WEIGHTS
from recipes.training.failure import JobFailure
from recipes.training.files import input_folder, sha256_of
from recipes.training.session import Session
from runs.protocol.manifest import MANIFEST_PATH, JobManifest


def start_from(session: Session, adapter: StartingAdapter) -> None:
    """The earlier run's stages become this run's first, so that the leak check sees what it was trained on."""
    outputs = input_folder("adapter")
    try:
        earlier = JobManifest.model_validate_json((outputs / MANIFEST_PATH).read_bytes())
        found = sha256_of(outputs / ADAPTER_WEIGHTS)
    except (OSError, ValidationError) as error:
        raise JobFailure(f"The adapter or the manifest of run {adapter.run} is missing or damaged.") from error
    if found != adapter.sha256:
        raise JobFailure(f"The adapter of run {adapter.run} is not the one that the recipe names.")
    session.start_adapter, session.manifest.stages = outputs / ADAPTER, earlier.stages
