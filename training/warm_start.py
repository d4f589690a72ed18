"""Supervised training before GRPO, and the score that it reaches. Its outputs are laid out like a small run's."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from pydantic import ValidationError
from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments
from trl import SFTConfig, SFTTrainer

import heldout
from environments import media
from recipes.definition import DATASET_NAME, WARM_START_FOLDER, Example, Recipe, WarmStart
from runs.protocol.manifest import ResultRow, SavedAdapter, Stage, WarmStartRecord
from runs.protocol.vocabulary import Outcome, Phase
from training import checkpoints
from training.adapters import sampling_with
from training.checkpoints import Checkpoint, Checkpointing, SavedBaseline, StepwiseTrainer
from training.demonstrations import gather_examples, inherited_examples, rows_of
from training.encoder import model_inputs
from training.packing import MicroBatch, gradient_checkpointing, micro_batch_tokens, micro_batches, packed_logprobs
from training.policy import Policy, why_not_packable
from training.reporter import Event, PhaseReporter
from training.rollouts import Row
from training.scoring import conditions, score
from training.session import Session
from training.sharding import open_trainer
from training.teacher import Collected
from training.workspace import SCRATCH, publish, sha256_of, write_output

logger = logging.getLogger(__name__)


IGNORED = -100
# One example of a collated batch, by column.
Padded = dict[str, list[int]]

ATTEMPTS = "attempts.json"


def sft_config(policy: Policy, recipe: Recipe, plan: WarmStart, seed: int, folder: Path) -> SFTConfig:
    return SFTConfig(
        output_dir=str(folder),
        num_train_epochs=plan.epochs,
        per_device_train_batch_size=plan.batch_size,
        learning_rate=plan.learning_rate,
        seed=seed,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        bf16=policy.hardware.dtype == torch.bfloat16,
        use_cpu=policy.hardware.device == "cpu",
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        save_steps=recipe.trainer.checkpoint_steps,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
    )


def labelled(rows: Sequence[Row]) -> Dataset:
    masks = ([0] * len(row.prompt_ids) + row.loss_mask for row in rows)
    labels = [
        [token if marked else IGNORED for token, marked in zip(row.token_ids, mask, strict=True)]
        for row, mask in zip(rows, masks, strict=True)
    ]
    return Dataset.from_dict({"input_ids": [row.token_ids for row in rows], "labels": labels})


class RowTrainer(StepwiseTrainer, SFTTrainer):
    """TRL's SFTTrainer on tokenized rows, with loss only on the tokens that the model would have chosen.

    Each micro-batch computes a shared prefix, such as an agent's system prompt, once.
    A test compares the loss and the gradients with the stock class's.
    """

    def __init__(self, policy: Policy, recipe: Recipe, rows: Sequence[Row], config: SFTConfig) -> None:
        self._packed = why_not_packable(policy.model.config) is None
        # The dataset has only their numbers, by which images and sounds are found while the rows live.
        self._rows = rows
        super().__init__(policy, recipe, args=config, train_dataset=labelled(rows))

    def training_step(self, model: PeftModel, inputs: dict[str, Tensor], num_items_in_batch: object = None) -> Tensor:
        model.train()
        columns = {name: values.tolist() for name, values in inputs.items()}
        examples = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        # Sorting puts examples with a shared prefix next to each other.
        examples.sort(key=_sequence)
        return self.add_gradient(examples, int((inputs["labels"] != IGNORED).sum()))

    def add_gradient(self, rows: Sequence[Padded], tokens: int) -> Tensor:
        def backward(each: MicroBatch) -> float:
            chosen = [rows[place] for place in each.places]
            width = max(len(row.token_ids) for row in each.rows)
            batch = {name: torch.tensor([row[name][:width] for row in chosen]) for name in chosen[0]}
            with gradient_checkpointing(self.policy_model, each.is_long):
                loss = self._forward(self._prepare_inputs(batch), torch.tensor(tokens, device=self.args.device))
                self.accelerator.backward(each.weight * loss)
            return float(loss.item())

        limit = micro_batch_tokens(self.policy_model)
        batches = list(micro_batches([Row(_sequence(row)) for row in rows], self._packed, limit))
        return torch.tensor(sum(self.each(batches, backward)), device=self.args.device)

    def _forward(self, batch: dict[str, Tensor], tokens: Tensor) -> Tensor:
        return self.compute_loss(self.model, batch, num_items_in_batch=tokens)

    def compute_loss(
        self, model: PeftModel, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if not self._packed:
            inputs = inputs | model_inputs(self.encoder, inputs["input_ids"])
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        present, scored = inputs["attention_mask"] > 0, inputs["labels"] != IGNORED
        with self.accelerator.autocast():
            logprobs = packed_logprobs(self.policy_model, inputs["input_ids"], present, scored, 1, self.encoder)
        return -logprobs.sum() / num_items_in_batch


def _sequence(example: Padded) -> list[int]:
    return example["input_ids"][: sum(example["attention_mask"])]


def train_warm_start(session: Session, plan: WarmStart) -> None:
    """Leaves the weights that GRPO continues."""
    folder, earlier = session.workspace.outputs / WARM_START_FOLDER, _earlier(session)
    examples = inherited_examples(session, plan, earlier / DATASET_NAME) if earlier else gather_examples(session, plan)
    _save_dataset(session, examples)
    if plan.teacher:
        session.manifest.teachers["warm_start"] = Collected.read(session.workspace.outputs).record(len(examples))
    start = checkpoints.last_whole_checkpoint(earlier) if earlier else None
    if earlier and start and start.folder == session.recipe.trainer.weights_folder:
        logger.info("Warm start: taken over from run %s.", start.stages[-1].run_id)
        checkpoints.inherit_adapter(folder, earlier, start)
        session.manifest.stages = start.stages
    else:
        # Whatever else the earlier run left came from other weights than those that are trained now.
        session.workspace = replace(session.workspace, earlier=None)
        _train(session, plan, examples, start, earlier / start.folder if earlier and start else None)
        checkpoints.prune_checkpoints(folder, kept=1)
    shutil.rmtree(folder / SCRATCH)
    session.start_adapter = folder / session.recipe.trainer.weights_folder
    session.save_manifest()


def score_warm_start(session: Session) -> None:
    """Like the baseline, but no attempt is reported: they belong to none of the three phases."""
    manifest, folder = session.manifest, session.workspace.outputs / WARM_START_FOLDER
    scored = SavedBaseline(
        run_id=manifest.stages[-1].run_id, task_ids=manifest.held_out, conditions=conditions(session), completions=[]
    )
    scored.completions = _inherited_attempts(session, scored) or _attempts(session)
    write_output(session.workspace.outputs, f"{WARM_START_FOLDER}/{ATTEMPTS}", scored)
    results = [
        ResultRow.model_validate(event | {"grading": event["grading"] | {"task": None}}) for event in scored.completions
    ]
    with (folder / DATASET_NAME).open("rb") as lines:
        examples = sum(1 for _ in lines)
    weights = session.recipe.trainer.weights_path
    manifest.warm_start = WarmStartRecord(
        run_id=scored.run_id,
        examples=examples,
        dataset_sha256=sha256_of(folder / DATASET_NAME),
        adapter=SavedAdapter(path=f"{WARM_START_FOLDER}/{weights}", sha256=sha256_of(folder / weights)),
        conditions=scored.conditions,
        results=results,
    )
    session.save_manifest()
    passed, errors = (sum(row.outcome is outcome for row in results) for outcome in (Outcome.PASSED, Outcome.ERROR))
    logger.info("After the warm start: %d of %d attempts passed, with %d errors.", passed, len(results), errors)


def _earlier(session: Session) -> Path | None:
    """Its checkpoints are of use only with the dataset that they were trained on."""
    folder = session.workspace.earlier and session.workspace.earlier / WARM_START_FOLDER
    return folder if folder and (folder / DATASET_NAME).is_file() else None


def _save_dataset(session: Session, examples: list[Example]) -> None:
    draft = session.workspace.outputs / SCRATCH / DATASET_NAME
    with draft.open("wb") as file:
        # With their files, which a run that resumes this one could not always make again.
        file.writelines(each.with_messages(media.inline_messages(each.messages)).line() for each in examples)
    publish(draft, session.workspace.outputs / WARM_START_FOLDER / DATASET_NAME)


def _train(
    session: Session, plan: WarmStart, examples: list[Example], start: Checkpoint | None, checkpoint: Path | None
) -> None:
    rows = [
        row for example in examples for row in rows_of(session.chats.get(example.environment, session.chat), example)
    ]
    logger.info(
        "Warm start: %d conversations, with %d tokens to learn.", len(examples), sum(sum(row.loss_mask) for row in rows)
    )
    config = sft_config(
        session.policy, session.recipe, plan, session.settings.seed, session.workspace.outputs / SCRATCH / "sft"
    )
    trainer = open_trainer(RowTrainer, session.policy, session.recipe, rows=rows, config=config)
    SupervisedSteps(session, examples, start).train(trainer, checkpoint)
    trainer.release()


class SupervisedSteps(Checkpointing):
    def __init__(self, session: Session, examples: list[Example], start: Checkpoint | None) -> None:
        super().__init__(session, start, session.workspace.outputs / WARM_START_FOLDER)
        # All of them from the first step on, since the order is shuffled.
        self._task_ids = sorted({example.task_id for example in examples})

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        if "loss" in logs:
            heldout.metrics({"warm_start_loss": logs["loss"]}, step=state.global_step)
            logger.info("Warm start, step %d of %d: loss %.3f.", state.global_step, state.max_steps, logs["loss"])

    def _stages(self, last_step: int) -> list[Stage]:
        start = self._start
        own = Stage(
            kind="supervised",
            run_id=self._session.workspace.run_id,
            first_step=start.step + 1 if start else 1,
            last_step=last_step,
            task_ids=self._task_ids,
        )
        return [*(start.stages if start else []), own]


class _Unreported(PhaseReporter):
    """Its attempts go into the manifest instead."""

    def started(self, *_: object) -> None:
        """Nothing is shown as in progress."""

    def _report(self, event: Event) -> ResultRow:
        return ResultRow.model_validate(event)


def _attempts(session: Session) -> list[Event]:
    with sampling_with(session, session.workspace.outputs / WARM_START_FOLDER / session.recipe.trainer.weights_folder):
        return score(session, _Unreported(Phase.EVALUATION, session.settings.traces), step=None)


def _inherited_attempts(session: Session, wanted: SavedBaseline) -> list[Event] | None:
    if earlier := _earlier(session):
        with suppress(OSError, ValidationError):
            saved = SavedBaseline.model_validate_json((earlier / ATTEMPTS).read_bytes())
            if saved.model_copy(update={"completions": []}) == wanted:
                return saved.completions
    return None
