"""Divides a step's rows into micro-batches, and packs sequences so that a shared prefix is computed once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

from recipes import memory
from recipes.memory import CHECKPOINTING_FACTOR, MICRO_BATCH_TOKENS
from training.encoder import Encoder, model_inputs
from training.rollouts import Row

ROOT = -1

# A micro-batch may be this many times larger if its rows are mostly a shared prefix, which each would compute again.
SHARED_PREFIX_FACTOR = 3
# Branches under the first length share one call of attention. On a CPU, those over the second take several.
BLOCK_TOKENS, CPU_BLOCK_TOKENS = 96, 256
# Logits exist for this many tokens of the vocabulary at a time on a GPU, and for this many positions on a CPU.
VOCABULARY_TILE, POSITION_TILE = 32768, 128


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


def _is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


class Blocks:
    """Attention over a tree, in runs of nodes that each meet only the nodes that they can see.

    Under one mask for the whole tree, every branch would be multiplied with every other.
    """

    def __init__(self, tree: PrefixTree, dtype: torch.dtype, device: torch.device) -> None:
        forks = [node for node, parent in enumerate(tree.parents) if node and parent != node - 1]
        edges = [0]
        for start, end in pairwise([*forks, len(tree)]):
            if max(start - edges[-1], end - start) >= BLOCK_TOKENS:
                edges.append(start)
        runs = list(pairwise([*edges, len(tree)]))
        if not _is_gpu(device):
            runs = [run for start, end in runs for run in pairwise([*range(start, end, CPU_BLOCK_TOKENS), end])]
        self._sizes, self._masks, seen = [end - start for start, end in runs], [], []
        for start, end in runs:
            is_branch = _is_gpu(device) and not any(start < fork < end for fork in forks)
            visible = tree.visibility([end - 1] if is_branch else range(start, end))
            seen.append(keys := visible.any(0).nonzero()[:, 0])
            # Flash attention takes the first kind of mask, and no other.
            mask = None if is_branch else torch.where(visible[:, keys], 0, -torch.inf).to(device, dtype)
            self._masks.append(causal_lower_right(end - start, len(keys)) if mask is None else mask)
        self._keys, self._widths = torch.cat(seen).to(device), [len(keys) for keys in seen]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """From (1, heads, nodes, width) to (1, nodes, heads, width)."""
        # Autocast leaves the rotated queries and keys in float32 where the weights are.
        query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
        keys, values = (each.index_select(0, self._keys).split(self._widths) for each in (key, value))
        parts = zip(query.split(self._sizes), keys, values, self._masks, strict=True)
        return torch.cat([_attend(*part, scale) for part in parts])[None]


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Each is (nodes, heads, width)."""
    (nodes, heads, width), sharing = query.shape, query.size(1) // key.size(1)
    if _is_gpu(query.device):
        # The kernel that takes a mask needs a key head for each query head.
        states = (query, key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1))
        query, key, value = (each.transpose(0, 1)[None] for each in states)
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)[0].transpose(0, 1)
    # In bfloat16, two plain products take a third of the time of the CPU's fused kernel.
    scores = (query * scale).transpose(0, 1).reshape(-1, sharing * nodes, width) @ key.permute(1, 2, 0)
    weights = (scores.view(heads, nodes, -1) + mask).softmax(-1).view_as(scores)
    return (weights @ value.transpose(0, 1)).view(heads, nodes, width).transpose(0, 1)


def _attention(module: nn.Module, *states: Tensor, blocks: Blocks | None = None, **options: Any) -> tuple[Tensor, None]:
    if blocks is None:
        return sdpa_attention_forward(module, *states, **options)
    return blocks.attend(states[0], states[1], states[2], options["scaling"]), None


AttentionInterface.register("sdpa", _attention)


def packed_logprobs(
    model: PreTrainedModel,
    input_ids: Tensor,
    present: Tensor,
    scored: Tensor,
    temperature: float,
    encoder: Encoder | None = None,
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
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else model.dtype
    inputs = model_inputs(encoder, torch.tensor([tree.tokens], device=device), tree.parents)
    hidden_states = model.get_decoder()(
        **{"position_ids": torch.tensor([tree.positions], device=device)} | inputs,
        blocks=Blocks(tree, dtype, device),
        # An attention that ignored the blocks would fail on this, and not mix the sequences.
        attention_mask=torch.empty((0, 0, 0, 0), device=device),
        use_cache=False,
    ).last_hidden_state[0]
    pairs = torch.stack([torch.tensor(predictors, device=device), input_ids[scored]])
    (nodes, tokens), pair_of_target = pairs.unique(dim=1, return_inverse=True)
    chosen = _logprobs(hidden_states[nodes], model.get_output_embeddings().weight, tokens, temperature)
    return chosen.new_zeros(input_ids.shape).masked_scatter(scored, chosen[pair_of_target])


def _logprobs(hidden: Tensor, head: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """In tiles. Whole logits would take 1.7 MiB for each token, at a vocabulary of 152,000."""
    if head.requires_grad or _is_gpu(head.device):
        return ChunkedLogProbFunction.apply(hidden, head, None, tokens, temperature, VOCABULARY_TILE, None, 1.0, ())[0]
    # TRL's tiles are slow without Triton. With a frozen head, each tile's gradient can be found while it is at hand.
    values, slopes = [], []
    # Used again for each tile, since fresh memory would take as long as the products.
    buffers = [head.new_empty((POSITION_TILE, len(head)), dtype=dtype) for dtype in (head.dtype, torch.float32)]
    with torch.no_grad():
        for states, wanted in zip(hidden.split(POSITION_TILE), tokens[:, None].split(POSITION_TILE), strict=True):
            logits, exact = (buffer[: len(states)] for buffer in buffers)
            exact.copy_(torch.mm(states.to(head.dtype), head.T, out=logits)).div_(temperature)
            values.append(torch.log_softmax(exact, -1, out=exact).gather(1, wanted))
            if hidden.requires_grad:
                slopes.append(logits.copy_(exact.exp_().scatter_(1, wanted, values[-1].expm1())) @ head)
    change = ((hidden.detach() - hidden).float() * torch.cat(slopes)).sum(-1) / temperature if slopes else 0
    return torch.cat(values)[:, 0] + change


@dataclass
class MicroBatch:
    rows: list[Row] = field(default_factory=list)
    # Where each is among the rows that were divided.
    places: list[int] = field(default_factory=list)
    # The tokens that are computed.
    size: int = 0
    is_long: bool = False
    # 0 for a copy that only keeps a process in step with the others.
    weight: float = 1

    def tensors(self, pad_id: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, which of them are no padding, and which were sampled."""

        def padded(values: list[list[int]], fill: int = 0) -> Tensor:
            tensors = [torch.tensor(each) for each in values]
            return nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill).to(device)

        return (
            padded([row.token_ids for row in self.rows], pad_id),
            padded([[1] * len(row.token_ids) for row in self.rows]) > 0,
            padded([[0] * len(row.prompt_ids) + row.loss_mask for row in self.rows]) > 0,
        )


def micro_batch_tokens(model: PreTrainedModel) -> int:
    if model.device.type != "cuda":
        return MICRO_BATCH_TOKENS
    gpu_bytes = torch.cuda.get_device_properties(model.device).total_memory
    number_bytes = 2 if torch.cuda.is_bf16_supported(including_emulation=False) else 4
    return memory.micro_batch_tokens(memory.Shape.of(model.config.to_dict()), gpu_bytes, number_bytes)


def micro_batches(rows: Sequence[Row], packed: bool, limit: int) -> Iterator[MicroBatch]:
    """Packed rows count a shared prefix once, and others count their padding."""
    current, tree, width = MicroBatch(), PrefixTree(), 0
    for place, row in enumerate(rows):
        tokens = row.token_ids
        growth, width = tree.growth(tokens), max(width, len(tokens))
        shared = len(tokens) - growth
        room = shared + SHARED_PREFIX_FACTOR * limit if shared > max(growth, limit / 2) else limit
        size = current.size + growth if packed else width * (len(current.rows) + 1)
        if current.rows and size > room:
            yield current
            current, tree, width, size = MicroBatch(), PrefixTree(), len(tokens), len(tokens)
        if packed:
            tree.add(tokens)
        current.rows.append(row)
        current.places.append(place)
        current.size, current.is_long = size, size > CHECKPOINTING_FACTOR * limit
    if current.rows:
        yield current


@contextmanager
def gradient_checkpointing(model: PreTrainedModel, wanted: bool) -> Iterator[None]:
    if not (wanted and model.supports_gradient_checkpointing):
        yield
        return
    # Layers ignore it in evaluation mode, which is how they are loaded, whatever the mode of PEFT's wrapper.
    model.train()._set_gradient_checkpointing(True, partial(checkpoint, use_reentrant=False))
    yield
    model._set_gradient_checkpointing(False)
