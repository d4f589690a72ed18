"""The one way in which baseline, training and evaluation get text from a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from peft import PeftModel


@dataclass(frozen=True)
class Completion:
    # With the end-of-turn token, if one was sampled.
    token_ids: list[int]
    # Of each token, after the temperature. For greedy decoding, at a temperature of 1.
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    # 0 is greedy. Nothing else shapes the distribution: no top-k, top-p or penalty, whatever the model suggests.
    temperature: float
    # Every end-of-turn token that the model declares.
    stop_ids: frozenset[int]

    def completion(self, token_ids: list[int], logprobs: list[float]) -> Completion:
        return Completion(token_ids, logprobs, "stop" if token_ids[-1] in self.stop_ids else "length")


class Sampler(Protocol):
    """Starts on the base model. Its randomness comes from torch's global generator, which checkpoints restore."""

    # Goes into the provenance and the decoding conditions.
    name: str

    def sample(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> list[Completion]:
        """One completion for each prompt, in order. A prompt that is repeated is sampled independently."""

    def use_adapter(self, model: PeftModel) -> None:
        """Sample with this model's LoRA weights as they are now, until the next call."""

    def forget(self) -> None:
        """No later prompt continues an earlier one, so whatever was kept for that can go."""

    def close(self) -> None: ...


def sample_within(
    sampler: Sampler, prompts: Sequence[Sequence[int]], rooms: Sequence[int], decoding: Decoding
) -> list[Completion]:
    """No completion is longer than the room that its prompt has, which must be at least one token."""
    limits = [min(room, decoding.max_new_tokens) for room in rooms]
    completions: dict[int, Completion] = {}
    for limit in dict.fromkeys(limits):
        indices = [index for index, own in enumerate(limits) if own == limit]
        sampled = sampler.sample([prompts[index] for index in indices], replace(decoding, max_new_tokens=limit))
        completions.update(zip(indices, sampled, strict=True))
    return [completions[index] for index in range(len(prompts))]
