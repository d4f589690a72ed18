"""The training phase, from the start or from a checkpoint, to a saved adapter."""

import logging
from pathlib import Path

from recipes.training.checkpoints import (
    ADAPTER_WEIGHTS,
    Checkpoint,
    inherit_adapter,
    last_whole_checkpoint,
)
from recipes.training.failure import JobFailure
from recipes.training.files import SCRATCH, sha256_of
from recipes.training.session import Session
from recipes.training.shortcuts import why_stock_update
from recipes.training.steps import Steps
from recipes.training.trainer import RolloutTrainer
from runs.protocol.manifest import SavedAdapter
from runs.protocol.vocabulary import Phase

logger = logging.getLogger(__name__)


def run_training(session: Session) -> list[dict[str, float]]:
    """Returns the figures of each step taken, and leaves the policy's model without an adapter, as it found it."""
    place, manifest = session.place, session.manifest
    start = _starting_point(session)
    reason = why_stock_update(session.policy.model.config, session.recipe.trainer)
    manifest.provenance |= {"update": "trl" if reason else "packed", "update_reason": reason}
    session.save_manifest()
    steps = Steps(session, start)
    if place.earlier and start and start.step == session.settings.steps:
        inherit_adapter(place.outputs, place.earlier, start)
    elif session.settings.sweep == "winner":
        raise JobFailure("The adapter that won the sweep is missing or damaged, and another would not be the winner.")
    else:
        _train(session, steps, place.earlier / start.folder if place.earlier and start else None)
    manifest.phases[Phase.TRAINING] = steps.reporter.record()
    manifest.adapter = SavedAdapter(path=ADAPTER_WEIGHTS, sha256=sha256_of(place.outputs / ADAPTER_WEIGHTS))
    session.save_manifest()
    return steps.history


def _starting_point(session: Session) -> Checkpoint | None:
    if session.place.earlier is None:
        return None
    start = last_whole_checkpoint(session.place.earlier)
    if start is None:
        logger.info("There is no whole checkpoint to resume from, so training starts from the beginning.")
        return None
    logger.info("Resuming from the checkpoint after step %d.", start.step)
    session.manifest.stages = start.stages
    session.manifest.provenance["resumed_after_step"] = start.step
    return start


def _train(session: Session, steps: Steps, checkpoint: Path | None) -> None:
    folder, tasks = session.place.outputs / SCRATCH / "trainer", session.tasks.training
    seed, start = session.settings.seed, session.start_adapter
    trainer = RolloutTrainer(session.policy, session.recipe, tasks, steps.collect, seed, folder, start, session.ranks)
    steps.train(trainer, checkpoint)
    trainer.model.unload()
