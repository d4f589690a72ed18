"""Takes a trainer to its last step. If a stop or another process's death comes first, no whole step is lost."""

import logging
import signal
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipes.training.checkpoints import Checkpoint, save_adapter, save_checkpoint
from recipes.training.failure import SamplerFailure, Stopped
from recipes.training.session import Session
from runs.protocol.manifest import Stage

logger = logging.getLogger(__name__)


class StepwiseTrainer(Trainer):
    """What the GRPO trainer and the supervised one both change in transformers' own."""

    def save_between_steps(self) -> None:
        """A checkpoint of the last whole step, for when the next could not be finished."""
        self._save_checkpoint(self.model, trial=None)
        self.callback_handler.on_save(self.args, self.state, self.control)

    def floating_point_ops(self, inputs: object) -> int:
        """The base class walks every module at each step for this figure, which nothing reads."""
        return 0


class Checkpointing(TrainerCallback):
    def __init__(self, session: Session, start: Checkpoint | None, folder: Path) -> None:
        """The checkpoints and the adapter are published in `folder`."""
        self._session, self._start, self._folder = session, start, folder
        self._saved_step = start.step if start else 0
        # Once set, training ends at the next step's boundary, with a checkpoint.
        self.stop_requested = False

    def train(self, trainer: StepwiseTrainer, checkpoint: Path | None) -> None:
        trainer.add_callback(self)
        # In the other phases there is nothing to save, so SIGTERM keeps its usual effect there.
        usual = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stop_requested", True))
        try:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except SamplerFailure:
            # A stop's SIGTERM goes to every process of the run, so it ends a vLLM server in the middle of a step.
            if self.has_unsaved_steps(trainer.state):
                trainer.save_between_steps()
            if not self.stop_requested:
                raise
        finally:
            signal.signal(signal.SIGTERM, usual)
        if self.stop_requested:
            raise Stopped

    def has_unsaved_steps(self, state: TrainerState) -> bool:
        return state.global_step > self._saved_step

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.stop_requested or state.global_step == state.max_steps:
            control.should_save = control.should_training_stop = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        session, step = self._session, state.global_step
        self._saved_step = step
        written = Path(args.output_dir) / f"checkpoint-{step}"
        session.manifest.stages = stages = self._stages(step)
        if step == state.max_steps:
            save_adapter(self._folder, written, step, stages, session.recipe.model)
        else:
            save_checkpoint(self._folder, written, step, stages)
            logger.info("Saved a checkpoint after step %d.", step)
        session.save_manifest()

    def _stages(self, last_step: int) -> list[Stage]:
        """All that the weights have been through."""
        raise NotImplementedError
