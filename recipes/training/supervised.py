"""TRL's SFTTrainer, on rows that are already tokens, with loss only where the model would have chosen the token."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from transformers import PrinterCallback
from trl import SFTConfig, SFTTrainer

from recipes.definition import Recipe
from recipes.training.adapters import lora_config
from recipes.training.checkpointing import StepwiseTrainer
from recipes.training.packed_logprobs import packed_logprobs
from recipes.training.passes import passes_of, sparing_memory
from recipes.training.policy import Policy
from recipes.training.ranks.leader import Ranks
from recipes.training.ranks.share import Figures
from recipes.training.rollouts import Row
from recipes.training.shortcuts import why_not_packable
from recipes.warm_start import WarmStart

IGNORED = -100
# One example of a collated batch, by column.
Padded = dict[str, list[int]]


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
    """Takes a batch in passes, and computes a shared beginning, such as an agent's system prompt, once in each.

    A test compares the loss and the gradients with the stock class's.
    """

    def __init__(
        self, policy: Policy, recipe: Recipe, rows: Sequence[Row], config: SFTConfig, ranks: Ranks | None = None
    ) -> None:
        self._packed, self._ranks = why_not_packable(policy.model.config) is None, ranks
        super().__init__(
            model=policy.model,
            processing_class=policy.tokenizer,
            args=config,
            peft_config=lora_config(recipe),
            train_dataset=labelled(rows),
        )
        self.remove_callback(PrinterCallback)
        if ranks:
            ranks.lead(self, partial(_followers_trainer, recipe, rows[0], Path(config.output_dir)))

    def training_step(self, model: PeftModel, inputs: dict[str, Tensor], num_items_in_batch: object = None) -> Tensor:
        model.train()
        columns = {name: values.tolist() for name, values in inputs.items()}
        examples = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        # Sorted, those that begin alike are neighbours.
        examples.sort(key=_sequence)
        targets, ranks = int((inputs["labels"] != IGNORED).sum()), self._ranks
        shares = ranks.add_gradient(self, examples, targets) if ranks else [self.add_gradient(examples, targets)]
        return torch.tensor(sum(share.loss for share in shares), device=self.args.device)

    def add_gradient(self, rows: Sequence[Padded], tokens: int) -> Figures:
        loss, divisor = torch.zeros((), device=self.args.device), torch.tensor(tokens, device=self.args.device)
        for each in passes_of([(Row(_sequence(row)), 0) for row in rows], self._packed):
            chosen, rows = rows[: len(each.rows)], rows[len(each.rows) :]
            width = max(len(row.token_ids) for row in each.rows)
            part = {name: torch.tensor([row[name][:width] for row in chosen]) for name in chosen[0]}
            with sparing_memory(self.model) if each.is_long else nullcontext():
                part_loss = self.compute_loss(self.model, self._prepare_inputs(part), num_items_in_batch=divisor)
                self.accelerator.backward(part_loss)
            loss += part_loss.detach()
        return Figures(loss.item())

    def compute_loss(
        self, model: PeftModel, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if not self._packed:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        present, scored = inputs["attention_mask"] > 0, inputs["labels"] != IGNORED
        with self.accelerator.autocast():
            logprobs = packed_logprobs(model.get_base_model(), inputs["input_ids"], present, scored, temperature=1)
        return -logprobs.sum() / num_items_in_batch


def _followers_trainer(recipe: Recipe, row: Row, folder: Path, policy: Policy) -> RowTrainer:
    """It takes no step of its own, so any plan will do."""
    return RowTrainer(policy, recipe, [row], sft_config(policy, recipe, WarmStart(), 0, folder))


def _sequence(example: Padded) -> list[int]:
    return example["input_ids"][: sum(example["attention_mask"])]
