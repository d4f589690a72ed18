"""Trains with TRL's own GRPOTrainer, on a job's tasks."""

import time
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from queue import Empty, SimpleQueue
from random import Random
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from environments import media
from environments.episodes import Reply
from runs.protocol.media import media_in, text_in
from training.adapters import lora_config
from training.rollouts import Group, Row
from training.samplers.base import Completion, Decoding
from training.session import Session

# A batch is complete when no request has come for this long. That wait is not counted as stock's time.
QUIET_SECONDS = {"episodes": 0.2, "harness": 3.0}


class StockSampler:
    """TRL leaves turns to a `rollout_func`. This one gives `generate` each turn of all the episodes as one batch."""

    name, context, together = "generate", 2**31, nullcontext

    def __init__(self) -> None:
        self._requests: SimpleQueue[tuple[list[int], Decoding, Future[Completion]]] = SimpleQueue()
        self.uncounted_seconds = 0.0

    def submit(self, prompt: list[int], decoding: Decoding, seed: int) -> Future[Completion]:
        self._requests.put((prompt, decoding, future := Future[Completion]()))
        return future

    def serve(self, trainer: GRPOTrainer, until: Future[Any], quiet: float) -> None:
        while not until.done():
            batch = []
            with suppress(Empty):
                batch.append(self._requests.get(timeout=0.01))
                while True:
                    began = time.perf_counter()
                    batch.append(self._requests.get(timeout=quiet))
            if not batch:
                continue
            self.uncounted_seconds += time.perf_counter() - began
            prompts = {"input_ids": [prompt for prompt, _, _ in batch]}
            inputs = trainer.processing_class.pad(prompts, padding_side="left", return_tensors="pt")
            rows = trainer.model.generate(**inputs.to(trainer.args.device), generation_config=trainer.generation_config)
            for (_, decoding, future), ids in zip(batch, rows[:, inputs.input_ids.size(1) :].tolist(), strict=True):
                length = next((n for n, token in enumerate(ids, 1) if token in decoding.stop_ids), len(ids))
                future.set_result(decoding.completion(ids[:length], [0.0] * length))

    def close(self) -> None:
        """It holds nothing."""


def train_stock(session: Session, sampler: StockSampler, rows: int) -> int:
    """Takes `rows` rollouts through the model at once. Returns the number of tokens that it sampled."""
    recipe, settings, tasks, chat = session.recipe, session.settings, session.tasks.training, session.chat
    size, names, coin = recipe.trainer.samples_per_prompt, session.harnesses(None, "training"), Random(settings.seed)
    has_turns, lengths = bool(recipe.harnesses or recipe.prompt.max_turns), []

    def play(prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        groups = [Group(tasks[int(index)], size, recipe.trainer.temperature) for index in prompts[::size]]
        started = session.start(groups, [names[number % len(names)] for number in range(len(groups))])
        sampler.serve(trainer, started, QUIET_SECONDS["harness" if recipe.harnesses else "episodes"])
        # TRL takes one row for each rollout, so where a harness made several it is spared the rest.
        blank = Row([0], [0], [0], [0.0])
        played = [rollout.rows[-1] if rollout.rows else blank for rollout in session.wait_for(started)]
        lengths.extend(sum(row.loss_mask) for row in played)
        return {
            "prompt_ids": [row.prompt_ids for row in played],
            "completion_ids": [row.completion_ids for row in played],
            "env_mask": [row.loss_mask for row in played],
            "logprobs": None,
        }

    def reward(completion_ids: list[list[int]], index: list[int], **_: Any) -> list[float | None]:
        lengths.extend(() if has_turns else map(len, completion_ids))
        if settings.random_rewards:
            return [coin.getrandbits(1) for _ in index]
        replies = [Reply(chat.text(ids), ids[-1] not in session.policy.stop_ids) for ids in completion_ids]
        episodes = session.tasks.environment.start([tasks[each] for each in index])
        session.tasks.environment.step(episodes, replies)
        return [episode.ending.reward for episode in episodes]

    prompts: list[Any] = [str(index) if has_turns else chat.opening(task.opening) for index, task in enumerate(tasks)]
    columns: dict[str, Any] = {"prompt": prompts, "index": range(len(prompts))}
    reader = session.policy.tokenizer
    if chat.processor:
        columns["prompt"] = [[each | {"content": text_in(each["content"])} for each in prompt] for prompt in prompts]
        columns["image"] = [media.open_image(media_in(prompt)[0]) for prompt in prompts]
        reader = chat.processor.stock
        reader.tokenizer.padding_side = "left"
        # It gets images of the same size, and its encoder is frozen too.
        reader.image_processor = type(reader.image_processor)(
            **reader.image_processor.to_dict() | recipe.prompt.processor_options
        )
    GRPOTrainer(
        model=session.policy.model,
        processing_class=reader,
        args=_config(session, min(rows, recipe.trainer.attempts_per_step)),
        peft_config=lora_config(recipe, session.policy.model),
        train_dataset=Dataset.from_dict(columns),
        reward_funcs=reward,
        rollout_func=play if has_turns else None,
    ).train()
    return sum(lengths)


def _config(session: Session, rows: int) -> GRPOConfig:
    recipe, hardware = session.recipe, session.policy.hardware
    return GRPOConfig(
        output_dir=str(session.workspace.outputs / "stock"),
        max_steps=session.settings.steps,
        seed=session.settings.seed,
        learning_rate=recipe.trainer.learning_rate,
        lr_scheduler_type=recipe.trainer.lr_scheduler_type,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=recipe.trainer.attempts_per_step // rows,
        num_generations=recipe.trainer.samples_per_prompt,
        max_completion_length=recipe.prompt.max_new_tokens,
        temperature=recipe.trainer.temperature,
        chat_template_kwargs=recipe.prompt.template_options,
        bf16=hardware.dtype == torch.bfloat16,
        use_cpu=hardware.device == "cpu",
        # Each of these would cost it time. On some GPUs TRL pads for the sake of cuDNN attention, which is off.
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        disable_dropout=True,
        shuffle_dataset=False,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
    )
