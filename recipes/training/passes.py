"""Divides a step's rows into forward and backward passes, which bounds the memory that activations need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from peft import PeftModel
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from trl.trainer.utils import pad

from recipes.training.prefix_tree import PrefixTree
from recipes.training.rollouts import Row

TOKENS_PER_PASS = 1024
# A pass takes this many times more where its rows are mostly a shared beginning, which each pass would compute again.
SHARED_STRETCH = 3
# Past this many times more, a layer's activations are computed again in the backward pass, and not kept.
KEPT_STRETCH = 1.5


@dataclass
class Pass:
    rows: list[Row] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    size: int = 0

    @property
    def is_long(self) -> bool:
        return self.size > KEPT_STRETCH * TOKENS_PER_PASS

    def columns(self, pad_id: int, device: torch.device) -> dict[str, Tensor]:
        """As TRL's loss takes them."""

        def padded(values: list[list[int]] | list[list[float]], fill: int = 0, side: str = "right") -> Tensor:
            return pad([torch.tensor(each) for each in values], padding_value=fill, padding_side=side).to(device)

        return {
            "prompt_ids": padded([row.prompt_ids for row in self.rows], pad_id, "left"),
            "prompt_mask": padded([[1] * len(row.prompt_ids) for row in self.rows], side="left"),
            "completion_ids": padded([row.completion_ids for row in self.rows], pad_id),
            "completion_mask": padded([[1] * len(row.completion_ids) for row in self.rows]),
            "tool_mask": padded([row.loss_mask for row in self.rows]),
            "sampling_per_token_logps": padded([row.logprobs for row in self.rows]),
            "advantages": torch.tensor(self.advantages, device=device),
        }


def passes_of(rows: Sequence[tuple[Row, float]], packed: bool) -> Iterator[Pass]:
    """Each row comes with its rollout's advantage. Packed rows count a shared beginning once."""
    current, tree = Pass(), PrefixTree()
    for row, advantage in rows:
        tokens = row.token_ids
        growth = tree.growth(tokens)
        shared = len(tokens) - growth
        worth_sharing = shared > max(growth, TOKENS_PER_PASS / 2)
        room = shared + SHARED_STRETCH * TOKENS_PER_PASS if worth_sharing else TOKENS_PER_PASS
        if current.rows and current.size + growth > room:
            yield current
            current, tree, growth = Pass(), PrefixTree(), len(tokens)
        if packed:
            tree.add(tokens)
        current.rows.append(row)
        current.advantages.append(advantage)
        current.size += growth
    if current.rows:
        yield current


@contextmanager
def sparing_memory(model: PeftModel) -> Iterator[None]:
    base = model.get_base_model()
    if not base.supports_gradient_checkpointing:
        yield
        return
    base._set_gradient_checkpointing(True, partial(checkpoint, use_reentrant=False))
    yield
    base._set_gradient_checkpointing(False)
