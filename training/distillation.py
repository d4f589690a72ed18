"""TRL's DistillationTrainer, fed with our rollouts. The divergence, the optimizer and the checkpoints are TRL's.

A test compares the loss and the gradients with the stock class's.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from pydantic import ValidationError
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer
from trl import DistillationConfig, DistillationTrainer

from recipes.definition import Recipe
from recipes.modalities import NO_MEDIA_IN_DISTILLATION
from runs.protocol.manifest import MANIFEST_PATH, JobManifest
from training.checkpoints import StepwiseTrainer
from training.packing import MicroBatch, gradient_checkpointing, micro_batch_tokens, micro_batches
from training.policy import Policy
from training.rollouts import Row
from training.teacher import load_teacher, require_same_files
from training.trainer import Collect, training_arguments
from training.workspace import JobFailure, Workspace

# Of one reply in each step, whose log-probabilities are compared with the sampler's.
COMPARED_TOKENS = 64


def check_teacher(recipe: Recipe, student: Path, workspace: Workspace) -> None:
    """It must have the student's vocabulary, and the files that taught the run which this one resumes."""
    found = workspace.teachers["distillation"]
    teacher = found.folder
    assert recipe.distillation and teacher
    if workspace.earlier:
        with suppress(OSError, ValidationError, KeyError):
            earlier = JobManifest.model_validate_json((workspace.earlier / MANIFEST_PATH).read_bytes())
            require_same_files(earlier.teachers["distillation"], found.record)
    try:
        configs = [AutoConfig.from_pretrained(each, trust_remote_code=False) for each in (student, teacher)]
        tokenizers = [AutoTokenizer.from_pretrained(each, trust_remote_code=False) for each in (student, teacher)]
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0][:300].rstrip(".")
        raise JobFailure(f"The model or its teacher could not be loaded. {cause}.") from error
    own, theirs = (each.get_text_config().vocab_size for each in configs)
    if own != theirs or tokenizers[0].get_vocab() != tokenizers[1].get_vocab():
        raise JobFailure(recipe.distillation.another_vocabulary(recipe.model, own, theirs))


class Distiller(StepwiseTrainer, DistillationTrainer):
    """The teacher reads the student's very tokens, and only those that the student chose have a loss."""

    def __init__(
        self,
        policy: Policy,
        recipe: Recipe,
        steps: int,
        collect: Collect,
        seed: int,
        folder: Path,
        teacher: Path,
        start: Path | None = None,
    ) -> None:
        assert recipe.distillation
        self._collect, self._settings = collect, recipe.trainer
        options: dict[str, Any] = {"beta": recipe.distillation.beta, "save_steps": recipe.trainer.checkpoint_steps}
        super().__init__(
            policy,
            recipe,
            teacher_model=load_teacher(teacher, policy.hardware).model,
            args=DistillationConfig(**training_arguments(recipe, policy.hardware, steps, seed, folder) | options),
            train_dataset=Dataset.from_dict({"prompt": [""] * steps * recipe.trainer.attempts_per_step}),
        )
        if start:
            self.continue_from(start)

    def training_step(self, model: nn.Module, inputs: object, num_items_in_batch: object = None) -> Tensor:
        model.train()
        masked = self._settings.mask_truncated_completions
        rollouts = [
            each for each in self._collect(self.model, self.state.global_step + 1) if not (masked and each.cut_off)
        ]
        rows = [row for each in rollouts for row in each.rows if any(row.loss_mask)]
        if any(min(row.token_ids) < 0 for row in rows):
            raise JobFailure(NO_MEDIA_IN_DISTILLATION)
        if rows:
            self._metrics["train"]["logprob_gap"].append(self._gap(rows[0]))
        return self.add_gradient(rows)

    def add_gradient(self, rows: Sequence[Row]) -> Tensor:
        tokens, device = sum(sum(row.loss_mask) for row in rows), self.args.device

        def backward(batch: MicroBatch) -> float:
            ids, present, scored = batch.tensors(self.processing_class.pad_token_id, device)
            # What a longer prompt has beyond the shortest is masked, as a tool's output is.
            start, mask = min(len(row.prompt_ids) for row in batch.rows), present.long()
            inputs = {"prompt_ids": ids[:, :start], "prompt_mask": mask[:, :start], "tool_mask": scored[:, start:]}
            inputs |= {"completion_ids": ids[:, start:], "completion_mask": mask[:, start:]}
            with gradient_checkpointing(self.policy_model, batch.is_long):
                loss = self.compute_loss(self.model, inputs, num_items_in_batch=tokens)
                self.accelerator.backward(loss)
            return float(loss.item())

        alike = sorted(rows, key=lambda row: len(row.prompt_ids))
        batches = list(micro_batches(alike, False, micro_batch_tokens(self.policy_model)))
        return torch.tensor(sum(self.each(batches, backward), 0.0), device=device)

    @torch.no_grad()
    def _gap(self, row: Row) -> float:
        """TRL's loss gives no log-probabilities, and a sampler on other weights would otherwise go unnoticed."""
        count, device = min(len(row.completion_ids), COMPARED_TOKENS), self.args.device
        ids = torch.tensor([row.prompt_ids + row.completion_ids[:count]], device=device)
        with self.accelerator.autocast():
            logits = self.policy_model(input_ids=ids[:, :-1], logits_to_keep=count, use_cache=False).logits[0, -count:]
        own = (logits.float() / self.temperature).log_softmax(-1).gather(1, ids[0, -count:, None])[:, 0].cpu()
        return (own - torch.tensor(row.logprobs[:count]))[torch.tensor(row.loss_mask[:count]) > 0].abs().mean().item()

    def release(self) -> None:
        self.teacher_models.clear()
        super().release()
