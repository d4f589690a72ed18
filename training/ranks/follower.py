"""A process that lends one GPU to a job. It does what the leader asks, and reports and saves nothing."""

import logging
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import Trainer

from training.policy import Hardware, Policy, claim_hardware, load_policy
from training.ranks.group import Disconnected, Group, UpdateMetrics, adapter_weights, gradient_of, sample_seeded, shaped
from training.ranks.processes import CAUSE, READY
from training.samplers.base import Completion, Decoding, Sampler
from training.samplers.candidate import CandidateSampler
from training.workspace import JobFailure, SamplerFailure

logger = logging.getLogger(__name__)


class Follower:
    """The leader calls its public methods by name."""

    def __init__(self, group: Group, rank: int, folder: Path, opened: ExitStack) -> None:
        self._group, self._rank, self._folder, self._opened = group, rank, folder, opened
        self._adapted: PeftModel | None = None

    def open(self, model: Path, hardware: Hardware, sampler_for: Callable[[Path, Policy], Sampler]) -> None:
        own = claim_hardware()
        if hardware.device == "cuda" and own.name != hardware.name:
            advice = "Start the worker with CUDA_VISIBLE_DEVICES set to GPUs of one model."
            raise JobFailure(f"It runs on {own.name}, and the first process on {hardware.name}. {advice}")
        self._policy = load_policy(model, hardware)
        self._sampler = self._opened.enter_context(closing(sampler_for(self._folder, self._policy)))

    def sample(self, shares: list[Sequence[Sequence[int]]], decoding: Decoding, seeds: list[int]) -> list[Completion]:
        return sample_seeded(self._sampler, shares[self._rank], decoding, seeds[self._rank])

    def forget(self) -> None:
        self._sampler.forget()

    def switch(self) -> None:
        cast(CandidateSampler, self._sampler).switch()

    def use_adapter(self, config: PeftConfig | None, weights: Tensor) -> None:
        """With no `config`, the weights are for the adapter that it has."""
        if config:
            self._unload()
            # PEFT would warn that the base model's name has changed.
            config.base_model_name_or_path = None
            self._adapted = get_peft_model(self._policy.model, config).eval()
        self._sampler.use_adapter(self._with_weights(weights))

    def open_trainer(self, trainer_for: Callable[[Policy], Trainer]) -> None:
        """Its trainer only computes gradients, so what the training loop would set up is set up here."""
        self._unload()
        self._trainer = trainer = trainer_for(self._policy)
        self._adapted = trainer.accelerator.prepare_model(trainer.model).train()
        trainer.current_gradient_accumulation_steps = 1

    def add_gradient(self, weights: Tensor, shares: list[Sequence[Any]], tokens: int) -> UpdateMetrics:
        self._with_weights(weights)
        return cast(UpdateMetrics, self._trainer.add_gradient(shares[self._rank], tokens))

    def reduce_gradient(self) -> None:
        self._group.sum(gradient_of(self._trainer.model))
        self._trainer.model.zero_grad()

    @torch.no_grad()
    def _with_weights(self, weights: Tensor) -> PeftModel:
        assert self._adapted is not None
        own = adapter_weights(self._adapted)
        for parameter, values in zip(own, shaped(weights, own), strict=True):
            parameter.copy_(values)
        return self._adapted

    def _unload(self) -> None:
        if self._adapted is not None:
            self._adapted.unload()


def serve(ranks_folder: Path, rank: int, count: int) -> None:
    folder = ranks_folder / str(rank)
    (folder / READY).touch()
    with ExitStack() as opened:
        group = opened.enter_context(closing(Group(ranks_folder, rank, count)))
        follower = Follower(group, rank, folder, opened)
        while command := group.broadcast():
            method, arguments = command
            group.gather(getattr(follower, method)(*arguments))


def follow(ranks_folder: Path, rank: int, count: int) -> int:
    try:
        serve(ranks_folder, rank, count)
    except Disconnected as error:
        logger.warning("Process %d of %d lost touch with the others: %s", rank + 1, count, error)
        return 0
    except Exception as error:  # Whatever it is, the leader fails the run with it.
        if isinstance(error, SamplerFailure) and error.output:
            logger.error("The sampler's last output:\n%s", error.output)
        (ranks_folder / str(rank) / CAUSE).write_text(_sentence(error), encoding="utf-8", errors="replace")
        return 1
    return 0


def _sentence(error: Exception) -> str:
    if isinstance(error, JobFailure):
        return str(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}."
