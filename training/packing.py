"""Packs sequences so that a shared prefix is computed once, and divides a step's rows into micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from peft import PeftModel
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from trl.trainer.utils import pad

from training.rollouts import Row

ROOT = -1

# Bounds the memory that activations need.
MICRO_BATCH_TOKENS = 1024
# A micro-batch may be this many times larger if its rows are mostly a shared prefix, which each would compute again.
SHARED_PREFIX_FACTOR = 3
# A micro-batch that is this many times larger uses gradient checkpointing.
CHECKPOINTING_FACTOR = 1.5


class PrefixTree:
    """A node is a token together with all that came before it. Parents come before their children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.parents: list[int] = []
        self._nodes: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, sequence: Iterable[int]) -> list[int]:
        """The node of each of its tokens."""
        path, node = [], ROOT
        for token in sequence:
            known = self.child(node, token)
            node = self.append(node, token) if known is None else known
            path.append(node)
        return path

    def append(self, parent: int, token: int) -> int:
        """A new node, even if the parent has such a child."""
        self._nodes.setdefault((parent, token), len(self))
        self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
        self.parents.append(parent)
        self.tokens.append(token)
        return len(self) - 1

    def child(self, parent: int, token: int) -> int | None:
        return self._nodes.get((parent, token))

    def growth(self, sequence: Sequence[int]) -> int:
        """How many nodes `add` would make."""
        node = ROOT
        for position, token in enumerate(sequence):
            if (known := self.child(node, token)) is None:
                return len(sequence) - position
            node = known
        return 0

    def visibility(self, nodes: Sequence[int] | None = None) -> torch.Tensor:
        """The attention mask's rows for these nodes, or for all: each is true at its node and that node's ancestors."""
        # In depth-first order, a node's descendants are the `sizes[node]` nodes that start with it.
        sizes = [1] * (len(self) + 1)
        for node in reversed(range(len(self))):
            sizes[self.parents[node]] += sizes[node]
        starts, vacant = [], [0] * (len(self) + 1)
        for node, parent in enumerate(self.parents):
            starts.append(vacant[parent])
            vacant[node], vacant[parent] = vacant[parent] + 1, vacant[parent] + sizes[node]
        first = torch.tensor(starts)
        own = (first if nodes is None else first[list(nodes)])[:, None]
        return (first <= own) & (own < first + torch.tensor(sizes[:-1]))


def packed_logprobs(
    model: PreTrainedModel, input_ids: Tensor, present: Tensor, scored: Tensor, temperature: float
) -> Tensor:
    """Log-probabilities with gradients, from one forward pass over the distinct prefixes of a batch.

    The result is shaped like `input_ids`, and zero outside `scored`. `present` is false on padding.
    """
    tree = PrefixTree()
    predictors = []
    for ids, row_present, row_scored in zip(input_ids.cpu(), present.cpu(), scored.cpu(), strict=True):
        targets = row_scored[row_present].nonzero()[:, 0].tolist()
        # The last scored token, and all that follows it, predicts nothing that counts.
        path = tree.add(ids[row_present][: max(targets, default=0)].tolist())
        predictors += [path[target - 1] for target in targets]
    device = input_ids.device
    # As numbers, or every layer would keep a converted copy of its own for the backward pass.
    mask = torch.zeros((len(tree), len(tree)), dtype=model.dtype, device=device)
    mask.masked_fill_(~tree.visibility().to(device), -torch.inf)
    hidden_states = model.base_model(
        input_ids=torch.tensor([tree.tokens], device=device),
        position_ids=torch.tensor([tree.positions], device=device),
        attention_mask=mask[None, None],
        use_cache=False,
    ).last_hidden_state[0]
    nodes, node_of_target = torch.tensor(predictors, device=device).unique(return_inverse=True)
    logits = model.get_output_embeddings()(hidden_states[nodes] / temperature)
    chosen = logits.log_softmax(-1, dtype=torch.float32)[node_of_target, input_ids[scored]]
    return chosen.new_zeros(input_ids.shape).masked_scatter(scored, chosen)


@dataclass
class MicroBatch:
    rows: list[Row] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    size: int = 0

    @property
    def is_long(self) -> bool:
        return self.size > CHECKPOINTING_FACTOR * MICRO_BATCH_TOKENS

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


def micro_batches(rows: Sequence[tuple[Row, float]], packed: bool) -> Iterator[MicroBatch]:
    """Each row comes with its rollout's advantage. Packed rows count a shared prefix once."""
    current, tree = MicroBatch(), PrefixTree()
    for row, advantage in rows:
        tokens = row.token_ids
        growth = tree.growth(tokens)
        shared = len(tokens) - growth
        worth_sharing = shared > max(growth, MICRO_BATCH_TOKENS / 2)
        room = shared + SHARED_PREFIX_FACTOR * MICRO_BATCH_TOKENS if worth_sharing else MICRO_BATCH_TOKENS
        if current.rows and current.size + growth > room:
            yield current
            current, tree, growth = MicroBatch(), PrefixTree(), len(tokens)
        if packed:
            tree.add(tokens)
        current.rows.append(row)
        current.advantages.append(advantage)
        current.size += growth
    if current.rows:
        yield current


@contextmanager
def gradient_checkpointing(model: PeftModel) -> Iterator[None]:
    base = model.get_base_model()
    if not base.supports_gradient_checkpointing:
        yield
        return
    base._set_gradient_checkpointing(True, partial(checkpoint, use_reentrant=False))
    yield
    base._set_gradient_checkpointing(False)
