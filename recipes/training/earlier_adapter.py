"""A recipe's model may be a base model with an earlier run's adapter. The baseline is scored with it."""

from recipes.definition import StartingAdapter
from recipes.training.checkpoints import ADAPTER, ADAPTER_WEIGHTS
from recipes.training.failure import JobFailure
from recipes.training.files import input_folder, sha256_of
from recipes.training.session import Session
from recipes.training.task_plan import earlier_stages


def start_from(session: Session, adapter: StartingAdapter) -> None:
    """The earlier run's stages become this run's first, so that the leak check sees what it was trained on."""
    outputs = input_folder("adapter")
    weights = outputs / ADAPTER_WEIGHTS
    if not weights.is_file() or sha256_of(weights) != adapter.sha256:
        raise JobFailure(f"The adapter of run {adapter.run} is not the one that the recipe names.")
    session.start_adapter, session.manifest.stages = outputs / ADAPTER, earlier_stages(adapter)
