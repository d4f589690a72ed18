"""TRL's GRPOTrainer, fed with our rollouts. Advantages, loss, optimizer and checkpoints are TRL's.

This overrides private methods, so TRL's version is pinned, and a test compares loss and gradients with the stock class.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from environments.episodes import Task
from recipes.definition import Recipe
from training.adapters import continue_from, lora_config
from training.checkpoints import StepwiseTrainer
from training.hardware import Hardware
from training.packing import MicroBatch, gradient_checkpointing, micro_batches, packed_logprobs
from training.policy import Policy, why_stock_update
from training.rollouts import Rollout, Row
from training.workspace import SamplerFailure

Batch = dict[str, Any]
# Given the current weights, the step's number from 1, and its tasks.
Collect = Callable[[PeftModel, int, list[Task]], list[Rollout]]


def grpo_config(recipe: Recipe, hardware: Hardware, steps: int, seed: int, folder: Path, **options: Any) -> GRPOConfig:
    settings = recipe.trainer
    return GRPOConfig(
        output_dir=str(folder),
        max_steps=steps,
        seed=seed,
        learning_rate=settings.learning_rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=settings.attempts_per_step,
        num_generations=settings.samples_per_prompt,
        max_completion_length=recipe.prompt.max_new_tokens,
        temperature=settings.temperature,
        beta=settings.kl_coefficient,
        # A sum over tokens divided by the batch's token count, so parts of a batch can be run apart or left out.
        loss_type="dapo",
        optim="adamw_torch_fused",
        bf16=hardware.dtype == torch.bfloat16,
        use_cpu=hardware.device == "cpu",
        gradient_checkpointing=False,
        disable_dropout=True,
        shuffle_dataset=False,
        dataloader_pin_memory=False,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
        **options,
    )


class RolloutTrainer(StepwiseTrainer, GRPOTrainer):
    """Takes `tasks` in order, so a checkpoint's step also fixes the position in them.

    TRL wants one row for each member of a group, and a rollout may have any number. So TRL is given the rewards, with
    a blank row each, and its loss is then taken over the real rows, which carry their rollout's advantage.
    """

    def __init__(
        self,
        policy: Policy,
        recipe: Recipe,
        tasks: Sequence[Task],
        collect: Collect,
        seed: int,
        folder: Path,
        start: Path | None = None,
    ) -> None:
        """`start` holds an adapter to continue."""
        self._tasks = {task.id: task for task in tasks}
        self._collect = collect
        self._packed = why_stock_update(policy.model.config, recipe.trainer) is None
        self._rollouts: list[Rollout] = []
        self._loss_mask = torch.empty(0)
        self._logprobs = torch.empty(0)
        steps = len(tasks) // recipe.trainer.prompts_per_step
        saving = {"save_steps": recipe.trainer.checkpoint_steps, "pad_to_multiple_of": None}
        super().__init__(
            model=policy.model,
            processing_class=policy.tokenizer,
            args=grpo_config(recipe, policy.hardware, steps, seed, folder, **saving),
            peft_config=lora_config(recipe),
            train_dataset=Dataset.from_dict({"prompt": [task.id for task in tasks]}),
            rollout_func=lambda prompts, _: self._roll_out(prompts),
            reward_funcs=_rollout_reward,
        )
        self.remove_callback(PrinterCallback)
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if start:
            continue_from(self.model, start)
        self._reference = [parameter.detach().clone() for parameter in self._trained] if self.beta else []

    def _roll_out(self, task_ids: list[str]) -> Batch:
        tasks = [self._tasks[task_id] for task_id in task_ids[:: self.num_generations]]
        self._rollouts = self._collect(self.model, self.state.global_step + 1, tasks)
        blank = [[self.processing_class.pad_token_id] for _ in self._rollouts]
        # TRL leaves an error's None out of its group's mean.
        rewards = [rollout.judgement.reward for rollout in self._rollouts]
        return {"prompt_ids": blank, "completion_ids": blank, "logprobs": None, "reward": rewards}

    def training_step(self, model: PeftModel, inputs: list[Batch], num_items_in_batch: object = None) -> Tensor:
        if not model.training:
            model.train()
        random_state = torch.get_rng_state()
        try:
            loss = self._backward(self._generate_and_score_completions(inputs)["advantages"].tolist())
        except SamplerFailure:
            # The run that resumes this one takes the step again, and must draw the same seeds.
            torch.set_rng_state(random_state)
            raise
        for parameter in self._trained:
            # AdamW passes over a parameter with no gradient. With a zero one, momentum moves it, as in stock TRL.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return loss

    def _backward(self, advantages: list[float]) -> Tensor:
        pairs = zip(self._rollouts, advantages, strict=True)
        rows = [(row, advantage) for rollout, advantage in pairs for row in rollout.rows if any(row.loss_mask)]
        # Rows without a gradient are not computed, and still count in the loss's divisor.
        tokens = sum(sum(row.loss_mask) for row, _ in rows)
        useful = [(row, advantage) for row, advantage in rows if advantage or not self._packed]
        return self.add_gradient(useful, tokens)

    def add_gradient(self, rows: Sequence[tuple[Row, float]], tokens: int) -> Tensor:
        divisor = torch.tensor(tokens, device=self.args.device)
        loss, gaps = torch.zeros((), device=self.args.device), []
        for each in micro_batches(rows, packed=self._packed):
            batch = self._inputs_of(each) | {"num_items_in_batch": divisor}
            self._loss_mask = batch["tool_mask"].bool()
            with gradient_checkpointing(self.model) if each.is_long else nullcontext():
                batch_loss = self._compute_loss(self.model, batch)
                self.accelerator.backward(batch_loss)
            loss += batch_loss.detach()
            gaps += (self._logprobs - batch["sampling_per_token_logps"])[self._loss_mask].abs().tolist()
        if gaps:
            self._metrics["train"]["logprob_gap"].append(fmean(gaps))
        return loss

    def _inputs_of(self, rows: MicroBatch) -> Batch:
        batch = rows.columns(self.processing_class.pad_token_id, self.args.device)
        if self.beta:
            ids, mask = (
                torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask")
            )
            with torch.no_grad(), self._reference_policy():
                scores = self._get_per_token_logps_and_entropies(self.model, ids, mask, batch["completion_ids"].size(1))
            batch["ref_per_token_logps"] = scores[0]
        return batch

    @contextmanager
    def _reference_policy(self) -> Iterator[None]:
        """The KL term's reference. TRL's is the base model, which would pull against a continued adapter."""
        current = [parameter.data for parameter in self._trained]
        for parameter, weights in zip(self._trained, self._reference, strict=True):
            parameter.data = weights
        yield
        for parameter, weights in zip(self._trained, current, strict=True):
            parameter.data = weights

    def _get_per_token_logps_and_entropies(
        self, model: PeftModel, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **options: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self._packed:
            scored = torch.zeros_like(input_ids, dtype=torch.bool)
            scored[:, -logits_to_keep:] = self._loss_mask
            with self.accelerator.autocast():
                packed = packed_logprobs(
                    model.get_base_model(), input_ids, attention_mask > 0, scored, self.temperature
                )
            logprobs = packed[:, -logits_to_keep:]
            # TRL only logs the entropy. We report the sampler's estimate, which covers the skipped rows too.
            result = (logprobs, torch.full_like(logprobs, torch.nan), None)
        else:
            result = super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, **options
            )
        self._logprobs = result[0].detach()
        return result


def _rollout_reward(reward: list[float | None], **_: object) -> list[float | None]:
    return reward
