"""Shares sampling and updates among a job's processes.

The first process runs the job as it would alone: it has the only environment and optimizer, and reports and saves
everything. The others hold a copy of the model each, and are sent the adapter's weights with their work.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from peft import PeftModel

from training.policy import Hardware, Policy, load_policy
from training.ranks.group import (
    Disconnected,
    Group,
    Learner,
    UpdateMetrics,
    adapter_weights,
    flat,
    gradient_of,
    sample_seeded,
    shaped,
    shares_of,
)
from training.ranks.processes import Followers
from training.samplers.base import Completion, Decoding, Sampler
from training.samplers.candidate import CandidateSampler
from training.workspace import SamplerFailure


class Ranks:
    """A `Sampler`, once it is open. A follower's death is a `SamplerFailure`: the leader can still save its state."""

    name: str

    def __init__(self, followers: Followers) -> None:
        self._followers, self._count = followers, followers.count
        self.failure: SamplerFailure | None = None
        self._sampler: Sampler | None = None
        # The model whose adapter the followers have a copy of.
        self._copied: PeftModel | None = None
        followers.wait_until_ready()
        with self._communicating():
            self._group = Group(followers.folder, 0, self._count)

    def open(
        self, model: Path, hardware: Hardware, sampler_for: Callable[[Path, Policy], Sampler], outputs: Path
    ) -> Policy:
        """Every process loads the model, and opens a sampler of its own."""

        def own() -> Policy:
            policy = load_policy(model, hardware)
            self._sampler = sampler_for(outputs, policy)
            self.name = self._sampler.name
            return policy

        return cast(Policy, self._ask(own, "open", model, hardware, sampler_for)[0])

    @property
    def own_sampler(self) -> Sampler:
        assert self._sampler is not None
        return self._sampler

    def sample(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> list[Completion]:
        # All seeds come from the leader's generator, which is the one that a checkpoint holds.
        shares, seeds = shares_of(prompts, self._count), torch.randint(2**62, (self._count,)).tolist()
        own = partial(sample_seeded, self.own_sampler, shares[0], decoding, seeds[0])
        return [completion for share in self._ask(own, "sample", shares, decoding, seeds) for completion in share]

    def use_adapter(self, model: PeftModel) -> None:
        config, self._copied = None if model is self._copied else model.active_peft_config, model
        self._ask(partial(self.own_sampler.use_adapter, model), "use_adapter", config, flat(adapter_weights(model)))

    def forget(self) -> None:
        self._ask(self.own_sampler.forget, "forget")

    def switch(self) -> None:
        self._ask(cast(CandidateSampler, self.own_sampler).switch, "switch")

    def lead(self, trainer: Learner, trainer_for: Callable[[Policy], Learner]) -> None:
        """Each follower makes a trainer that computes the same loss."""
        self._copied = trainer.model
        self._ask(lambda: None, "open_trainer", trainer_for)

    def add_gradient(self, trainer: Learner, rows: Sequence[Any], tokens: int) -> list[UpdateMetrics]:
        """Leaves the sum of all gradients in the trainer's model. No micro-batch waits for another process."""
        weights, shares = adapter_weights(trainer.model), shares_of(rows, self._count)
        own = partial(trainer.add_gradient, shares[0], tokens)
        figures = self._ask(own, "add_gradient", flat(weights), shares, tokens)
        total = self._ask(partial(self._sum, gradient_of(trainer.model)), "reduce_gradient")[0]
        for parameter, values in zip(weights, shaped(total, weights), strict=True):
            parameter.grad = values
        return figures

    def close(self) -> None:
        with suppress(SamplerFailure), self._communicating():
            self._group.broadcast(None)
            self._followers.wait()
        self._group.close()
        if self._sampler:
            self._sampler.close()

    def _ask(self, own: Callable[[], Any], method: str, *arguments: object) -> list[Any]:
        """The results by rank: that of `own`, and those of each follower's `method`, which runs meanwhile."""
        with self._communicating():
            self._group.broadcast((method, arguments))
        try:
            result = own()
        finally:
            # Also after an error, which a harness may survive, so that the next command finds them listening.
            with self._communicating():
                results = self._group.gather(None)
        return [result, *results[1:]]

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._communicating():
            return self._group.sum(tensor)

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        if self.failure:
            raise self.failure
        try:
            yield
        except Disconnected as error:
            lost = SamplerFailure("The job's processes lost touch with one another.", str(error))
            self.failure = self._followers.failure() or lost
            raise self.failure from error
