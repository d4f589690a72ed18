"""`make gpu-check`: the product's sampler and trainer against stock TRL, on random weights in the shapes of Qwen3.

It needs no database and no download. `--small` is the same check at a size that a CPU finishes in seconds.
"""

import argparse
import gc
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, PrinterCallback, Qwen3Config, TrainerCallback
from transformers.utils import logging
from trl import GRPOConfig, GRPOTrainer

from recipes.compile import JOB_ENVIRONMENT
from recipes.definition import Recipe, find_recipe
from recipes.memory import GIB, PROCESS_BYTES, Machine, Shape, Workload
from runs.runtimes.environment import DEFAULTS, cuda_variables, find_gpus
from training.adapters import lora_config
from training.hardware import Hardware, claim_hardware, gpu_fault
from training.policy import Policy, load_policy
from training.qualification import MAX_LOGPROB_GAP, made_up_rollouts, random_row
from training.rollouts import Row
from training.samplers.base import Decoding, Sampler
from training.samplers.choice import open_sampler
from training.trainer import RolloutTrainer

QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {"Qwen3 0.6B": (1024, 3072, 28, 16), "Qwen3 4B": (2560, 9728, 36, 32)}
SMALL = {"vocab_size": 512, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 256}
SMALL_SHAPES = {"Small": (64, 128, 2, 4)}
ROLLOUTS, PROMPT_TOKENS = 8, 32
# What a card that is sold as 80 GB offers.
CARD_BYTES = 79 * GIB


class Watch(TrainerCallback):
    """Keeps the last step's time, and its gradient."""

    def on_train_begin(self, *_: object, model: Any, **__: object) -> None:
        # A fresh adapter changes nothing, which would hide a sampler that ignored it.
        generator = torch.Generator().manual_seed(0)
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=generator))

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.began = _now()

    def on_pre_optimizer_step(self, *_: object, model: Any, **__: object) -> None:
        self.gradient = torch.cat([each.grad.flatten().float() for each in model.parameters() if each.requires_grad])

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds = _now() - self.began


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Measured:
    seconds: float
    gradient: torch.Tensor
    # torch's, in bytes. It is not known on a CPU.
    peak: int | None
    logprob_gap: float | None = None

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, peak " + (f"{self.peak / GIB:.1f} GiB" if self.peak else "memory unavailable")


def measured(trainer: GRPOTrainer) -> Measured:
    trainer.add_callback(watch := Watch())
    trainer.remove_callback(PrinterCallback)
    trainer.args.save_strategy, trainer.args.max_grad_norm = "no", 0
    trainer.train()
    peak = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else None
    gaps = [log["logprob_gap"] for log in trainer.state.log_history if "logprob_gap" in log]
    return Measured(watch.seconds, watch.gradient.cpu(), peak, max(gaps, default=None))


def if_it_fits(work: Callable[..., Measured], *arguments: Any) -> Measured | None:
    _free_memory()
    try:
        return work(*arguments)
    except torch.OutOfMemoryError:
        return None


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def save_random_model(config: Qwen3Config, folder: Path, hardware: Hardware) -> None:
    torch.manual_seed(0)
    with torch.device(hardware.device):
        AutoModelForCausalLM.from_config(config, dtype=hardware.dtype).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"t{number}": number for number in range(config.vocab_size)}, "t0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", eos_token="t1", chat_template="t2").save_pretrained(
        folder
    )


@dataclass
class Check:
    folder: Path
    hardware: Hardware
    config: Qwen3Config
    recipe: Recipe

    def rows(self, tokens: int) -> list[Row]:
        """A group: one prompt, and replies that share nothing."""
        chance = Random(0)
        rows = [random_row(chance, self.config.vocab_size, PROMPT_TOKENS, tokens) for _ in range(ROLLOUTS)]
        return [replace(row, prompt_ids=rows[0].prompt_ids) for row in rows]

    def ours(self, policy: Policy, steps: int, rows_of: Callable[[Any, int], list[Row]], corrects: bool) -> Measured:
        def collect(model: Any, step: int) -> Any:
            return made_up_rollouts(rows_of(model, step))

        trainer = RolloutTrainer(policy, self.recipe, steps, collect, 0, self.folder / "ours", corrects=corrects)
        try:
            return measured(trainer)
        finally:
            trainer.release()

    def stock(self, rows: list[Row], steps: int, dtype: torch.dtype, at_once: int, checkpointing: bool) -> Measured:
        policy = load_policy(self.folder, replace(self.hardware, dtype=dtype))
        columns = {name: [getattr(row, name) for row in rows] for name in ("prompt_ids", "completion_ids")}
        config = GRPOConfig(
            output_dir=str(self.folder / "stock"),
            max_steps=steps,
            num_generations=ROLLOUTS,
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=ROLLOUTS // at_once,
            gradient_checkpointing=checkpointing,
            max_completion_length=len(rows[0].completion_ids),
            bf16=dtype == torch.bfloat16,
            use_cpu=self.hardware.device == "cpu",
            **{"pad_to_multiple_of": None, "disable_dropout": True, "disable_tqdm": True, "report_to": "none"},
        )
        rewards = [rollout.judgement.reward for rollout in made_up_rollouts(rows)]
        trainer = GRPOTrainer(
            model=policy.model,
            processing_class=policy.tokenizer,
            args=config,
            peft_config=lora_config(self.recipe, policy.model),
            train_dataset=Dataset.from_dict({"prompt": ["t2"] * steps}),
            rollout_func=lambda *_: columns | {"logprobs": None},
            reward_funcs=lambda **_: rewards,
        )
        return measured(trainer)

    def gradients(self, tokens: int) -> Iterator[tuple[bool, str]]:
        """In bfloat16 no two ways of computing agree exactly, so TRL's own rounding is the yardstick."""
        rows, dtype = self.rows(tokens), self.hardware.dtype
        exact, theirs = (if_it_fits(self.stock, rows, 1, each, 1, True) for each in (torch.float32, dtype))
        ours = if_it_fits(lambda: self.ours(load_policy(self.folder, self.hardware), 1, lambda *_: rows, False))
        if not (exact and theirs and ours):
            yield False, "Gradients: not checked, for lack of memory."
            return
        own, stock = (
            ((each.gradient - exact.gradient).norm() / exact.gradient.norm()).item() for each in (ours, theirs)
        )
        yield (
            own <= max(2 * stock, 1e-4),
            f"Gradients differ from TRL's in float32 by {own:.1e}; TRL's own by {stock:.1e}.",
        )

    def speed(self, tokens: int, longest: int | None) -> Iterator[tuple[bool, str]]:
        rows, choices = self.rows(tokens), product((1, 4, ROLLOUTS), (False, True))
        tried = {choice: if_it_fits(self.stock, rows, 2, self.hardware.dtype, *choice) for choice in choices}
        _free_memory()
        policy, sampling = load_policy(self.folder, self.hardware), [0.0]

        def sample(model: Any, step: int) -> list[Row]:
            began = _now()
            sampler.load_weights(model, step - 1)
            with sampler.together():
                decoding, prompt = Decoding(tokens, 1.0, frozenset()), rows[0].prompt_ids
                replies = [sampler.submit(prompt, decoding, seed) for seed in range(ROLLOUTS)]
            sampled = [Row(prompt) for _ in replies]
            for row, reply in zip(sampled, replies, strict=True):
                row.add_sampled(reply.result())
            sampling[0] = _now() - began
            return sampled

        with closing(open_sampler(policy, self.recipe, self.folder / "sampler")) as sampler:
            ours = if_it_fits(self.ours, policy, 2, sample, sampler.name == "vllm")
            if ours:
                yield from _compared(
                    replace(ours, seconds=ours.seconds - sampling[0]), tried, sampler, sampling[0], tokens
                )
            else:
                yield False, f"Replies of {tokens:,} tokens ran out of memory."
            if longest:
                yield self._fits(policy, sampler, longest)

    def _fits(self, policy: Policy, sampler: Sampler, tokens: int) -> tuple[bool, str]:
        """Beside the sampler. That takes what a card has spare, so it counts with the least that it needs."""
        ours = if_it_fits(self.ours, policy, 2, lambda *_: self.rows(tokens), False)
        if ours is None or ours.peak is None:
            return bool(ours), f"Replies of {tokens:,} tokens: {ours or 'out of memory on this card'}."
        shape = Shape.of(self.config.to_dict())
        assert shape is not None
        card = torch.cuda.get_device_properties().total_memory
        machine = Machine(card, True, sampler.name == "vllm", self.hardware.dtype.itemsize)
        work = Workload(shape, self.recipe, PROMPT_TOKENS + tokens)
        total = ours.peak + PROCESS_BYTES + machine.has_vllm * work.sampler_bytes(machine)
        figures = f"{total / GIB:.1f} GiB with the sampler, where the review says {work.needed(machine) / GIB:.1f}"
        fits = total <= CARD_BYTES
        return fits, f"Replies of {tokens:,} tokens {'fit' if fits else 'do not fit'} 80 GB: {figures}. Update: {ours}."


def _compared(
    ours: Measured, tried: dict[Any, Measured | None], sampler: Sampler, sampling: float, tokens: int
) -> Iterator[tuple[bool, str]]:
    assert ours.logprob_gap is not None
    yield ours.logprob_gap < MAX_LOGPROB_GAP, f"Sampler and trainer differ by {ours.logprob_gap:.1e} a token."
    rate = ROLLOUTS * tokens / sampling
    yield True, f"Sampling {ROLLOUTS} × {tokens:,} tokens with {sampler.name}: {sampling:.2f} s, {rate:,.0f} a second."
    yield True, f"Heldout's update: {ours}."
    if not (ran := {choice: result for choice, result in tried.items() if result}):
        yield True, "TRL's update ran out of memory in every configuration."
        return
    (at_once, checkpointing), best = min(ran.items(), key=lambda pair: pair[1].seconds)
    how = f"{at_once} at once, {'with' if checkpointing else 'no'} checkpointing; the fastest of {len(ran)} that ran"
    yield True, f"TRL's update ({how}): {best}."
    whole = (best.seconds + sampling) / (ours.seconds + sampling)
    yield True, f"Speed: {best.seconds / ours.seconds:.2f}× TRL's update, {whole:.2f}× its step with the same sampler."


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny shape and short replies, on a CPU or a GPU")
    small = parser.parse_args(arguments).small
    if not small and (fault := gpu_fault()):
        print(f"{fault} Without a GPU, `make gpu-check ARGS=--small` runs the same code.", file=sys.stderr)
        return 2
    hardware, failed, recipe = claim_hardware(), False, find_recipe("countdown-0.6b")
    assert recipe is not None
    recipe = recipe.model_copy(update={"trainer": recipe.trainer.model_copy(update={"prompts_per_step": 1})})
    common, shapes, tokens = (SMALL, SMALL_SHAPES, 16) if small else (QWEN3, SHAPES, 4096)
    with tempfile.TemporaryDirectory() as scratch:
        for name, sizes in shapes.items():
            print(f"{name}, on {hardware}", flush=True)
            config = Qwen3Config(
                **common, eos_token_id=1, **dict(zip(SIZES, sizes, strict=True)), tie_word_embeddings=True
            )
            check = Check(Path(scratch, "model"), hardware, config, recipe)
            save_random_model(config, check.folder, hardware)
            longest = 2 * tokens if name == list(shapes)[-1] else None
            for part in (check.gradients(tokens // 8), check.speed(tokens, longest)):
                for passed, line in part:
                    print(f"  {'' if passed else 'FAILED: '}{line}", flush=True)
                    failed |= not passed
            shutil.rmtree(check.folder)
    return int(failed)


if __name__ == "__main__":
    # Given several GPUs, Trainer would multiply the batch.
    os.environ.update(cuda_variables([gpu["id"] for gpu in find_gpus()[:1]]))
    os.environ.update(DEFAULTS | JOB_ENVIRONMENT)
    logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)
    sys.exit(main(sys.argv[1:]))
