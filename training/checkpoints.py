"""Saves checkpoints, and finds the one to resume from.

A lost run may have delivered only some of a checkpoint's files, so each has an index of their hashes.
"""

import logging
import shutil
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft.tuners.lora import LoraLayer
from pydantic import BaseModel, ValidationError
from torch import nn
from torch.distributed.checkpoint import FileSystemReader, load
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from recipes.compile import BASELINE_PATH
from recipes.definition import Recipe
from runs.protocol.manifest import Conditions, ReplayRecord, Stage
from training.adapters import InPlaceLora, continue_from, lora_config
from training.encoder import freeze_encoders
from training.packing import MicroBatch
from training.policy import Policy
from training.reporter import Event
from training.session import Session
from training.weights import load_whole, save_weights
from training.workspace import SCRATCH, JobFailure, SamplerFailure, Stopped, publish, sha256_of, write_output

logger = logging.getLogger(__name__)


CHECKPOINTS = "checkpoints"
# Followed by their step: the weights that validation has kept.
BEST = f"{CHECKPOINTS}/best-"
# The newest may not have reached storage when a worker is lost.
KEPT = 2
# torch.distributed.checkpoint lists its files in this one.
SHARD_INDEX = ".metadata"

Result = TypeVar("Result")


class Checkpoint(BaseModel):
    step: int
    stages: list[Stage]
    # TRL's checkpoint, or after the last step the trained weights.
    folder: str
    sha256: dict[str, str]
    # The hashes of other outputs without which it cannot be resumed, by path: those of validation.
    needs: dict[str, str] = {}

    @property
    def index(self) -> str:
        return f"{CHECKPOINTS}/step-{self.step}.json"

    def is_whole(self, outputs: Path) -> bool:
        paths = {outputs / self.folder / name: digest for name, digest in self.sha256.items()}
        paths |= {outputs / path: digest for path, digest in self.needs.items()}
        return all(path.is_file() and sha256_of(path) == digest for path, digest in paths.items())


class SavedBaseline(BaseModel):
    run_id: str
    task_ids: list[str]
    conditions: Conditions
    completions: list[Event]
    replay: ReplayRecord | None = None


def save_checkpoint(outputs: Path, written: Path, step: int, stages: list[Stage], needs: dict[str, str]) -> None:
    """Moves the folder that TRL has `written` into the outputs."""
    (written / "README.md").unlink(missing_ok=True)
    _publish(outputs, written, f"{CHECKPOINTS}/step-{step}", step, stages, needs)
    prune_checkpoints(outputs, KEPT)
    logger.info("Saved a checkpoint after step %d.", step)


def save_trained(outputs: Path, model: nn.Module, step: int, stages: list[Stage], session: Session) -> None:
    folder = session.recipe.trainer.weights_folder
    save_weights(model, outputs / SCRATCH / folder, session.policy, session.recipe.model)
    _publish(outputs, outputs / SCRATCH / folder, folder, step, stages, {})


def inherit_adapter(outputs: Path, earlier: Path, checkpoint: Checkpoint) -> None:
    copy_trained(outputs, earlier / checkpoint.folder, checkpoint)


def copy_trained(outputs: Path, source: Path, checkpoint: Checkpoint) -> None:
    """Publishes weights that are saved already, as the checkpoint's folder."""
    draft = Path(shutil.copytree(source, outputs / SCRATCH / checkpoint.folder))
    # A resumed run's files may be read-only, and a folder must be writable to be moved.
    draft.chmod(0o755)
    _publish(outputs, draft, checkpoint.folder, checkpoint.step, checkpoint.stages, checkpoint.needs)


def prune_checkpoints(outputs: Path, kept: int, needed: Iterable[str] = ()) -> None:
    """Weights that validation kept go too, unless they are `needed`, or a checkpoint that stays needs them."""
    checkpoints = _newest_first(outputs)
    for checkpoint in checkpoints[kept:]:
        (outputs / checkpoint.index).unlink()
        shutil.rmtree(outputs / checkpoint.folder)
    paths = chain(needed, *(checkpoint.needs for checkpoint in checkpoints[:kept]))
    for folder in set(outputs.glob(f"{BEST}*")) - {(outputs / path).parent for path in paths}:
        shutil.rmtree(folder)


def last_whole_checkpoint(outputs: Path) -> Checkpoint | None:
    return next((checkpoint for checkpoint in _newest_first(outputs) if checkpoint.is_whole(outputs)), None)


def saved_baseline(outputs: Path) -> SavedBaseline | None:
    with suppress(OSError, ValidationError):
        return SavedBaseline.model_validate_json((outputs / BASELINE_PATH).read_bytes())
    return None


def _publish(outputs: Path, draft: Path, folder: str, step: int, stages: list[Stage], needs: dict[str, str]) -> None:
    hashes = {path.name: sha256_of(path) for path in draft.iterdir()}
    checkpoint = Checkpoint(step=step, stages=stages, folder=folder, sha256=hashes, needs=needs)
    publish(draft, outputs / folder)
    write_output(outputs, checkpoint.index, checkpoint)


def _newest_first(outputs: Path) -> list[Checkpoint]:
    found = []
    for path in outputs.glob(f"{CHECKPOINTS}/step-*.json"):
        with suppress(ValidationError):
            found.append(Checkpoint.model_validate_json(path.read_bytes()))
    return sorted(found, key=lambda checkpoint: -checkpoint.step)


class StepwiseTrainer(Trainer):
    """The base of the GRPO trainer and the supervised one. It trains the policy's model by the recipe's method."""

    optimizer: Any

    def __init__(self, policy: Policy, recipe: Recipe, **options: Any) -> None:
        self.policy_model, self._is_full = policy.model, recipe.trainer.method == "full"
        self._dtypes = {name: parameter.dtype for name, parameter in policy.model.named_parameters()}
        self.encoder = policy.encoder
        if self._is_full and recipe.media:
            freeze_encoders(policy.model)
        lora = None if self._is_full else lora_config(recipe, policy.model)
        super().__init__(model=policy.model, processing_class=policy.tokenizer, peft_config=lora, **options)
        self.remove_callback(PrinterCallback)
        for parameter in self.trained:
            # Most updates are too small to change a number in bfloat16. Autocast still computes in it.
            parameter.data = parameter.data.float()
        for layer in self.model.modules():
            if isinstance(layer, LoraLayer):
                layer.lora_variant["default"], layer.cast_input_dtype_enabled = InPlaceLora(), False

    @property
    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def each(self, batches: Sequence[MicroBatch], compute: Callable[[MicroBatch], Result]) -> list[Result]:
        """The one loop over micro-batches, which several processes can share. Results are on the CPU."""
        return [compute(batch) for batch in batches]

    def continue_from(self, folder: Path) -> None:
        (load_whole if self._is_full else continue_from)(self.model, folder)

    def release(self) -> None:
        """Leaves the policy's model as it was found, but for the weights that full fine-tuning has changed."""
        self.optimizer = self.callback_handler.optimizer = self.lr_scheduler = None
        self.accelerator.free_memory()
        self.model.zero_grad()
        if not self._is_full:
            self.model.unload()
        for name, parameter in self.policy_model.named_parameters():
            parameter.data = parameter.data.to(self._dtypes[name])
        # TRL's and Accelerate's wrappers.
        for name in ("forward", "_original_forward", "_is_accelerate_prepared"):
            vars(self.policy_model).pop(name, None)
        self.policy_model.eval()

    def _save(self, output_dir: str, state_dict: object = None) -> None:
        # Resuming passes over the weights that have another name in the hub's format, such as experts.
        self.model.save_pretrained(output_dir, **({"save_original_format": False} if self._is_full else {}))

    def optimizer_state(self) -> dict[str, Any]:
        state = self.optimizer.state
        return {name: state[parameter] for name, parameter in self.model.named_parameters() if parameter in state}

    def _load_optimizer_and_scheduler(self, folder: str) -> None:
        super()._load_optimizer_and_scheduler(folder)
        if Path(folder, SHARD_INDEX).exists():
            self.load_shards(Path(folder))

    def load_shards(self, folder: Path, **options: Any) -> None:
        """The optimizer's state, as any number of processes saved it."""
        saved = FileSystemReader(folder).read_metadata().state_dict_metadata
        for name, parameter in self.model.named_parameters():
            if f"{name}.step" in saved:
                moments = {moment: torch.zeros_like(parameter) for moment in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
        load(self.optimizer_state(), checkpoint_id=folder, **options)

    def save_between_steps(self) -> None:
        """A checkpoint of the last whole step, for when the next could not be finished."""
        self._save_checkpoint(self.model, trial=None)
        self.callback_handler.on_save(self.args, self.state, self.control)

    def floating_point_ops(self, inputs: object) -> int:
        """The base class walks every module at each step for this figure, which nothing reads."""
        return 0


class Checkpointing(TrainerCallback):
    """Runs a trainer to its last step. If it is stopped, or another process dies, no finished step is lost."""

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
        except Exception as error:
            # After any other, the trainer's state may be halfway through an update.
            if not (isinstance(error, SamplerFailure) or self._session.sampler.ended_with(error)):
                raise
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

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any) -> None:
        session, step = self._session, state.global_step
        if not all(weights.isfinite().all() for weights in parts["model"].parameters() if weights.requires_grad):
            # Saving them would prune a sound checkpoint, and a resume would start from them.
            raise JobFailure(f"Training diverged: by step {step} the weights are not finite. Lower the learning rate.")
        self._saved_step = step
        written = Path(args.output_dir) / f"checkpoint-{step}"
        session.manifest.stages = stages = self._stages(step)
        self._save(parts["model"], written, state, stages)
        session.save_manifest()

    def _save(self, model: nn.Module, written: Path, state: TrainerState, stages: list[Stage]) -> None:
        if state.global_step == state.max_steps:
            save_trained(self._folder, model, state.global_step, stages, self._session)
        else:
            save_checkpoint(self._folder, written, state.global_step, stages, {})

    def _stages(self, last_step: int) -> list[Stage]:
        """Every stage of training that the weights have had."""
        raise NotImplementedError
