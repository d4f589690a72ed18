"""TRL's GRPOTrainer, fed with our rollouts. Advantages, loss, optimizer and checkpoints are TRL's.

This overrides private methods, so TRL's version is pinned, and a test compares loss and gradients with the stock class.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from trl import GRPOConfig, GRPOTrainer

from recipes.definition import Recipe
from training.checkpoints import StepwiseTrainer
from training.encoder import model_inputs
from training.hardware import Hardware
from training.packing import MicroBatch, gradient_checkpointing, micro_batch_tokens, micro_batches, packed_logprobs
from training.policy import Policy, why_not_packable
from training.rollouts import Rollout, Row
from training.workspace import SamplerFailure

Batch = dict[str, Any]
# Given the current weights and the step's number from 1. It returns the step's groups, one after another.
Collect = Callable[[nn.Module, int], list[Rollout]]

SAME_IN_EVERY_TRAINER = ("learning_rate", "warmup_steps", "max_grad_norm", "weight_decay", "temperature", "top_p")
SAME_IN_TRL = (
    *("loss_type", "epsilon", "epsilon_high", "importance_sampling_level", "vllm_importance_sampling_mode"),
    *("scale_rewards", "mask_truncated_completions"),
)
# These losses are means over the step's tokens. The others are means over its rollouts.
TOKEN_MEANS = ("dapo", "bnpo", "cispo", "vespo")


def training_arguments(recipe: Recipe, hardware: Hardware, steps: int, seed: int, folder: Path) -> dict[str, Any]:
    """Those that GRPO and distillation share."""
    settings = recipe.trainer
    is_constant = settings.lr_scheduler_type == "constant"
    return dict(
        output_dir=str(folder),
        max_steps=steps,
        seed=seed,
        # transformers' constant schedule would ignore the warm-up.
        lr_scheduler_type="constant_with_warmup" if is_constant else settings.lr_scheduler_type,
        per_device_train_batch_size=settings.attempts_per_step,
        max_completion_length=recipe.longest_reply,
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
        **{name: getattr(settings, name) for name in SAME_IN_EVERY_TRAINER},
    )


def grpo_config(recipe: Recipe, hardware: Hardware, steps: int, seed: int, folder: Path, **options: Any) -> GRPOConfig:
    settings = recipe.trainer
    own = {name: getattr(settings, name) for name in SAME_IN_TRL}
    own |= {"beta": settings.kl_coefficient, "num_generations": settings.samples_per_prompt}
    return GRPOConfig(**training_arguments(recipe, hardware, steps, seed, folder) | own | options)


@dataclass(eq=False)
class Sampled:
    """A rollout as the loss sees it: its sampled tokens alone, as one sequence, however many rows hold them."""

    advantage: float
    is_stale: bool
    # Log-probabilities: the sampler's, the reference policy's and ours. Ours are the sampler's until they are computed.
    sampler: Tensor
    reference: Tensor
    own: Tensor
    is_computed: bool = False


class RolloutTrainer(StepwiseTrainer, GRPOTrainer):
    """TRL wants one row for each member of a group, all in one pass, and a rollout may have any number of any length.

    So TRL is given the rewards, with a blank row each, for the advantages. The model then runs on micro-batches of the
    real rows, and TRL's loss on the log-probabilities that they give.
    """

    def __init__(
        self,
        policy: Policy,
        recipe: Recipe,
        steps: int,
        collect: Collect,
        seed: int,
        folder: Path,
        start: Path | None = None,
        corrects: bool = False,
    ) -> None:
        """`start` holds weights to continue. `corrects` is for a sampler whose arithmetic is not the trainer's."""
        self._collect, self._settings, self._corrects = collect, recipe.trainer, corrects
        self._packed = why_not_packable(policy.model.config) is None
        self._rollouts: list[Rollout] = []
        # For each row of the step: its rollout, and where its tokens are among the rollout's.
        self._spans: list[tuple[Sampled, slice]] = []
        self._logprobs, self._has_moved = torch.empty(0), False
        # With a beta, TRL would load a reference policy of its own.
        options = {"save_steps": recipe.trainer.checkpoint_steps, "pad_to_multiple_of": None, "beta": 0.0}
        super().__init__(
            policy,
            recipe,
            args=grpo_config(recipe, policy.hardware, steps, seed, folder, **options),
            train_dataset=Dataset.from_dict({"prompt": [""] * steps * recipe.trainer.prompts_per_step}),
            rollout_func=lambda *_: self._roll_out(),
            reward_funcs=_rollout_reward,
        )
        if start:
            self.continue_from(start)
        # The KL term's reference is where training starts. TRL's, the base model, would pull against a warm start.
        self._reference = [each.detach().clone() for each in self.trained] if recipe.trainer.kl_coefficient else []
        self._has_router_loss, self.aux_loss_enabled = self.aux_loss_enabled, False  # type: ignore[has-type]

    def _roll_out(self) -> Batch:
        self._rollouts = self._collect(self.model, self.state.global_step + 1)
        blank = [[self.processing_class.pad_token_id] for _ in self._rollouts]
        # TRL leaves an error's None out of its group's mean.
        rewards = [rollout.judgement.reward for rollout in self._rollouts]
        return {"prompt_ids": blank, "completion_ids": blank, "logprobs": None, "reward": rewards}

    def training_step(self, model: nn.Module, inputs: list[Batch], num_items_in_batch: object = None) -> Tensor:
        if not model.training:
            model.train()
        random_state = torch.get_rng_state()
        try:
            advantages = self._generate_and_score_completions(inputs)["advantages"].tolist()
        except SamplerFailure:
            # The run that resumes this one takes the step again, and must draw the same seeds.
            torch.set_rng_state(random_state)
            raise
        rollouts, rows = self._lay_out(advantages)
        idle = self._settings.skip_steps_without_contrast and not any(advantages)
        batches = [] if idle else list(micro_batches(rows, self._packed, micro_batch_tokens(self.policy_model)))
        tokens = sum(len(each.sampler) for each in rollouts)
        router_loss = self._add_gradients(batches, tokens)
        if not (batches or idle):
            for parameter in self.trained:
                # AdamW passes over a parameter with no gradient. With a zero one, momentum moves it, as in stock TRL.
                parameter.grad = torch.zeros_like(parameter)
        return self._report([each for each in rollouts if each.is_computed], tokens, router_loss)

    def _lay_out(self, advantages: list[float]) -> tuple[list[Sampled], list[Row]]:
        """The rollouts that count in the loss's divisor, and those of their rows that have a gradient."""
        rollouts, rows, self._spans = [], [], []
        for rollout, advantage in zip(self._rollouts, advantages, strict=True):
            if self.mask_truncated_completions and rollout.cut_off:
                continue
            chosen = [p for row in rollout.rows for p, own in zip(row.logprobs, row.loss_mask, strict=True) if own]
            logprobs, version = torch.tensor(chosen), rollout.policy_version
            is_stale = version is not None and version < self.state.global_step
            rollouts.append(sampled := Sampled(advantage, is_stale, logprobs, logprobs.clone(), logprobs.clone()))
            end = 0
            for row in rollout.rows if advantage or self._reference or self._has_router_loss else ():
                if count := sum(row.loss_mask):
                    rows.append(row)
                    self._spans.append((sampled, slice(end, end := end + count)))
        return rollouts, rows

    def _add_gradients(self, batches: list[MicroBatch], tokens: int) -> float:
        """Returns the router's loss, which is the only part that `_report` cannot work out."""
        if self._reference:
            with self._reference_policy():
                self._keep("reference", batches, [logprobs for logprobs, _ in self.each(batches, self._look)])
        routing = None
        if batches and (self._has_router_loss or self._splits_a_ratio(batches)):
            # Some terms depend on other micro-batches, so all of them are looked at before any gradient is taken.
            logprobs, routings = zip(*self.each(batches, self._look), strict=True)
            self._keep("own", batches, logprobs)
            routing = torch.stack(routings).sum(0).to(self.args.device) if self._has_router_loss else None
        self._keep("own", batches, self.each(batches, partial(self._backward, tokens=tokens, routing=routing)))
        return 0.0 if routing is None else self._router_loss(routing, routing).item()

    def _splits_a_ratio(self, batches: list[MicroBatch]) -> bool:
        """Whether the loss takes the probability ratio of a whole rollout that is in several micro-batches."""
        per_token = self.importance_sampling_level == "token" and self.vllm_importance_sampling_mode.startswith("token")
        is_split = any(self._spans[batch.places[0]][1].start for batch in batches)
        return is_split and (self.loss_type == "vespo" or not per_token)

    def _by_row(self, batch: MicroBatch, logprobs: Tensor) -> Iterator[tuple[Sampled, slice, Tensor]]:
        spans = [self._spans[place] for place in batch.places]
        parts = logprobs.split([span.stop - span.start for _, span in spans])
        return ((rollout, span, part) for (rollout, span), part in zip(spans, parts, strict=True))

    def _keep(self, whose: str, batches: list[MicroBatch], results: Sequence[Tensor]) -> None:
        for batch, logprobs in zip(batches, results, strict=True):
            for rollout, span, part in self._by_row(batch, logprobs):
                getattr(rollout, whose)[span], rollout.is_computed = part, True

    def _forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The sampled tokens' log-probabilities, and for each expert how often it was chosen and its probabilities."""
        model, routers = self.policy_model, []
        ids, present, scored = batch.tensors(self.processing_class.pad_token_id, self.args.device)
        with self.accelerator.autocast():
            if self._packed:
                return packed_logprobs(model, ids, present, scored, self.temperature, self.encoder)[
                    scored
                ], torch.empty(0)
            options = {"output_router_logits": True} if self._has_router_loss else {}
            with model.base_model.register_forward_hook(lambda *call: routers.extend(call[2].get("router_logits", ()))):
                labels = ids.masked_fill(~scored, -100)
                output = model(
                    **model_inputs(self.encoder, ids),
                    attention_mask=present.long(),
                    labels=labels,
                    fused_lm_head=True,
                    **options,
                )
        routing = sum(self._routing(logits[present.flatten()]) for logits in routers) if routers else torch.empty(0)
        return output.log_probs[scored[:, 1:]], routing

    def _routing(self, logits: Tensor) -> Tensor:
        probabilities = logits.float().softmax(-1)
        chosen = probabilities.topk(self.policy_model.config.get_text_config().num_experts_per_tok).indices
        return torch.stack([chosen.flatten().bincount(minlength=logits.size(1)).float(), probabilities.sum(0)])

    def _router_loss(self, whole: Tensor, part: Tensor) -> Tensor:
        """A part's share of transformers' load-balancing loss, which is of the whole step and so counts once."""
        decisions = whole[1].sum()
        return self.router_aux_loss_coef * whole.size(1) * (whole[0] / decisions * part[1] / decisions).sum()

    @torch.no_grad()
    def _look(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        logprobs, routing = self._forward(batch)
        return logprobs.cpu(), routing.cpu()

    def _backward(self, batch: MicroBatch, tokens: int, routing: Tensor | None) -> Tensor:
        with gradient_checkpointing(self.policy_model, batch.is_long):
            logprobs, own_routing = self._forward(batch)
            whole: dict[Sampled, Tensor] = {}
            for rollout, span, part in self._by_row(batch, logprobs):
                whole.setdefault(rollout, rollout.own.to(part.device, copy=True))[span] = part
            loss = self._loss(whole, tokens) + (0 if routing is None else self._router_loss(routing, own_routing))
            self.accelerator.backward(batch.weight * loss)
        return logprobs.detach().cpu()

    def _loss(self, logprobs: dict[Sampled, Tensor], tokens: int) -> Tensor:
        """These rollouts' share of TRL's loss for the step. `tokens` were sampled in all of the step's rollouts."""
        device, rollouts = self.args.device, list(logprobs)

        def padded(values: list[Tensor]) -> Tensor:
            return nn.utils.rnn.pad_sequence(values, batch_first=True).to(device)

        mask = padded([torch.ones(len(each.own), dtype=torch.long) for each in rollouts])
        self._logprobs = padded(list(logprobs.values()))
        sampler = self._before_top_p(padded([each.sampler for each in rollouts]), self._logprobs.detach())
        is_stale = torch.tensor([[each.is_stale] for each in rollouts], device=device)
        inputs = {
            **dict.fromkeys(("prompt_ids", "prompt_mask"), mask[:, :0]),
            **dict.fromkeys(("completion_ids", "completion_mask"), mask),
            "advantages": torch.tensor([each.advantage for each in rollouts], device=device),
            # As in TRL's asynchronous trainer, the policy that a stale rollout came from is known by its sampler.
            "old_per_token_logps": torch.where(is_stale, sampler, self._logprobs.detach()),
            "sampling_per_token_logps": sampler,
            "ref_per_token_logps": padded([each.reference for each in rollouts]),
            "num_items_in_batch": mask.sum(),
        }
        # Anywhere else, these would have TRL look for a reference policy and a vLLM of its own.
        self.beta, self.use_vllm = self._settings.kl_coefficient, self._corrects
        loss = self._compute_loss(self.model, inputs)
        self.beta, self.use_vllm = 0.0, False
        return loss * (mask.sum() / tokens if self.loss_type in TOKEN_MEANS else len(rollouts) / len(self._rollouts))

    def _before_top_p(self, sampler: Tensor, own: Tensor) -> Tensor:
        """With a temperature, vLLM's probabilities are divided by the nucleus's, which lies between top-p and 1.

        Of the values that they could have had, the nearest to ours is taken, so that equal policies have a ratio of 1.
        """
        is_divided = self._corrects and self.temperature != 1
        return own.clamp(sampler + math.log(self.top_p), sampler) if is_divided else sampler

    def _get_per_token_logps_and_entropies(self, *_: object, **__: object) -> tuple[Tensor, Tensor, None]:
        # TRL only logs the entropy. We report the sampler's estimate, which covers the skipped rows too.
        return self._logprobs, torch.full_like(self._logprobs, torch.nan), None

    def _report(self, computed: list[Sampled], tokens: int, router_loss: float) -> Tensor:
        """The step's loss. Its metrics replace TRL's, which are of blank rows and parts of the step."""
        metrics, loss = self._metrics["train"], torch.tensor(router_loss, device=self.args.device)
        metrics.clear()
        if computed:
            loss += self._loss({each: each.own for each in computed}, tokens)
        names = {"kl": "kl", "clip_ratio/region_mean": "clip_ratio", "cispo_clip_ratio": "clip_ratio"}
        kept = {ours: metrics[name] for name, ours in names.items() if name in metrics}
        if not self._settings.max_staleness:
            kept.pop("clip_ratio", None)
        fresh = [each for each in computed if not (each.is_stale and self._has_moved)]
        if gaps := [each.own - self._before_top_p(each.sampler, each.own) for each in fresh]:
            kept["logprob_gap"] = [torch.cat(gaps).abs().mean().item()]
        self._has_moved |= bool(computed)
        metrics.clear()
        metrics |= kept | ({"aux_loss": [router_loss / self.router_aux_loss_coef]} if router_loss else {})
        return loss

    @contextmanager
    def _reference_policy(self) -> Iterator[None]:
        @torch.no_grad()
        def exchange() -> None:
            for parameter, other in zip(self.trained, self._reference, strict=True):
                held = parameter.clone()
                parameter.copy_(other)
                other.copy_(held)

        exchange()
        yield
        exchange()

    def release(self) -> None:
        self._reference = []
        super().release()


def _rollout_reward(reward: list[float | None], **_: object) -> list[float | None]:
    return reward
