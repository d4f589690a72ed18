"""What the leader and its followers each do with their share of the work."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from peft import PeftModel
from torch import Tensor, nn

from recipes.training.sampler import Completion, Decoding, Sampler

Item = TypeVar("Item")


@dataclass
class Figures:
    """Of some rows of an update."""

    loss: float = 0.0
    # For each token, how far the sampler's log-probability is from the trainer's.
    gaps: list[float] = field(default_factory=list)
    # For each pass.
    kl: list[float] = field(default_factory=list)


class Learner(Protocol):
    model: PeftModel

    def add_gradient(self, rows: Sequence[Any], tokens: int) -> Figures:
        """`tokens` is the whole step's divisor, so the gradients of any shares add up to the step's."""


def shares_of(items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    """Neighbours stay together, because they begin alike. A share may be empty."""
    return [items[len(items) * rank // count : len(items) * (rank + 1) // count] for rank in range(count)]


def sample_seeded(
    sampler: Sampler, prompts: Sequence[Sequence[int]], decoding: Decoding, seed: int
) -> list[Completion]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return sampler.sample(prompts, decoding)


def adapter_weights(model: PeftModel) -> list[nn.Parameter]:
    return [parameter for name, parameter in model.named_parameters() if "lora_" in name]


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu()


def shaped(values: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undoes `flat`."""
    parts = values.to(like[0].device).split([tensor.numel() for tensor in like])
    return [part.view_as(tensor).to(tensor.dtype, copy=True) for part, tensor in zip(parts, like, strict=True)]


def gradient_of(model: PeftModel) -> Tensor:
    return flat([torch.zeros_like(each) if each.grad is None else each.grad for each in adapter_weights(model)])
