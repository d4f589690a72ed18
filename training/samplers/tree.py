"""The in-process sampler. Completions share one KV cache, and those that are equal so far share one row.

A wave is a batch of prompts that are sampled together.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from training.packing import ROOT, PrefixTree
from training.samplers.base import Completion, Decoding, Request, WaveSampler, Weights
from training.samplers.model import SamplingModel

WARM_UP_PASSES = 2

# The size of the prefix cache.
CPU_BYTES = 2 * 2**30
GPU_SHARE = 0.1
# The slot dimension of a cache, whose shape is [layer, head, slot, width].
SLOT_DIM = 2

# Every row's attention runs over the whole wave's cache, so its cost grows with the square of this.
WAVE = 32
FIXED_WAVE = 64
# Besides its first prompt's. On a CPU, attention over this many slots costs a row as much as the weights do.
WAVE_TOKENS = 4096
FIXED_WAVE_TOKENS = 32_768
# What a wave's replies may come to. The cache has a slot for each, so with a high limit fewer are sampled together.
WAVE_REPLY_TOKENS = 16_384
FIXED_WAVE_REPLY_TOKENS = 131_072
# Tokens that go through the model together, which bounds the size of their attention mask.
CHUNK = 512
FIXED_CHUNK = 4096
SLOT_BLOCK = 1024


class FixedStep:
    """A decoding step whose shapes and addresses never change, so that CUDA can replay it as one graph.

    Rows that are not in use write to, and see, only the cache's last slot, which no real token gets.
    """

    def __init__(self, model: SamplingModel, cache: Tensor, rows: int) -> None:
        self._model, self._cache = model, cache
        self._spare = cache.size(-2) - 1
        # Tokens, positions and slots.
        self._numbers = torch.zeros((3, rows), dtype=torch.long, device=cache.device)
        self._seen = torch.zeros((rows, cache.size(-2)), dtype=torch.bool, device=cache.device)
        self._clear()
        self._recording = self._record() if cache.is_cuda else None

    def __call__(self, tokens: Tensor, positions: Tensor, written: Tensor, seen: Tensor) -> Tensor:
        rows = len(tokens)
        self._clear()
        self._numbers[:, :rows] = torch.stack([tokens, positions, written])
        self._seen[:rows, self._spare] = False
        self._seen[:rows, : seen.size(1)] = seen
        if self._recording is None:
            return self._run()[:rows]
        graph, hidden_states = self._recording
        graph.replay()
        return hidden_states[:rows]

    def _clear(self) -> None:
        self._numbers[2] = self._spare
        self._seen.zero_()
        self._seen[:, self._spare] = True

    def _run(self) -> Tensor:
        tokens, positions, written = self._numbers
        return self._model.hidden_states(self._cache, tokens, positions, written, self._seen)

    def _record(self) -> tuple["torch.cuda.CUDAGraph", Tensor]:
        # Libraries set themselves up on first use, which a graph cannot hold. torch asks for a side stream.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP_PASSES):
                self._run()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            hidden_states = self._run()
        return graph, hidden_states


class PrefixCache:
    """Keys and values from earlier waves, so that a conversation's next turn computes only its new tokens.

    A node's number is its slot, here as in a wave's cache. When it is full it starts afresh.
    """

    def __init__(self) -> None:
        self._tree = PrefixTree()
        self._stored: Tensor | None = None

    def remember(self, wave: PrefixTree, cache: Tensor) -> None:
        if self._stored is None:
            self._stored = _room_like(cache)
        slots = self._slots_of(wave)
        if len(self._tree) + len(wave) - len(slots) > self._stored.size(SLOT_DIM):
            self._tree, slots = PrefixTree(), {}
        first, slots[ROOT] = len(self._tree), ROOT
        new = [node for node in range(len(wave)) if node not in slots][: self._stored.size(SLOT_DIM) - first]
        for node in new:
            slots[node] = self._tree.append(slots[wave.parents[node]], wave.tokens[node])
        _copy(cache, new, self._stored, list(range(first, len(self._tree))))

    def recall(self, wave: PrefixTree, cache: Tensor) -> set[int]:
        """Fills in what it has of the wave's cache, and returns those nodes."""
        slots = self._slots_of(wave)
        if self._stored is not None:
            _copy(self._stored, list(slots.values()), cache, list(slots))
        return set(slots)

    def _slots_of(self, wave: PrefixTree) -> dict[int, int]:
        slots = {ROOT: ROOT}
        for node, (parent, token) in enumerate(zip(wave.parents, wave.tokens, strict=True)):
            if parent in slots and (slot := self._tree.child(slots[parent], token)) is not None:
                slots[node] = slot
        del slots[ROOT]
        return slots


def _room_like(cache: Tensor) -> Tensor:
    """On a CPU, memory is taken only as slots are written."""
    size = GPU_SHARE * torch.cuda.mem_get_info()[1] if cache.is_cuda else CPU_BYTES
    layers, heads, _, width = cache.shape
    return cache.new_empty((layers, heads, int(size) // (layers * heads * width * cache.itemsize), width))


def _copy(source: Tensor, read: list[int], target: Tensor, written: list[int]) -> None:
    reads, writes = torch.tensor([read, written], dtype=torch.long, device=source.device)
    # A layer at a time, so that no copy of the whole is made on the way.
    for from_layer, to_layer in zip(source, target, strict=True):
        to_layer.index_copy_(SLOT_DIM - 1, writes, from_layer.index_select(SLOT_DIM - 1, reads))


class TreeSampler(WaveSampler):
    """With `fixed_shapes`, steps are padded to one shape. That wastes arithmetic, and on CUDA saves every launch."""

    def __init__(self, base: PreTrainedModel, fixed_shapes: bool = False) -> None:
        super().__init__(base.config.max_position_embeddings)
        self.name = "tree, static cache" if fixed_shapes else "tree"
        self._model = SamplingModel(base)
        self._fixed_shapes = fixed_shapes
        self._cache = self._model.empty_cache(0)
        self._fixed_step: FixedStep | None = None
        self._forget()

    def _load(self, model: Weights) -> None:
        self._forget()
        if self._model.use_adapter(model):
            # A graph holds the products and addresses that it was recorded with.
            self._fixed_step = None

    @torch.inference_mode()
    def _sample(self, requests: list[Request]) -> list[Completion]:
        prompts, decoding = [each.prompt for each in requests], requests[0].decoding
        self._chances = iter([each.chance for each in requests])
        waves = self._waves(prompts, decoding.max_new_tokens)
        return [completion for wave in waves for completion in self._sample_wave(*wave, decoding)]

    def _forget(self) -> None:
        self._earlier = PrefixCache()
        # It is still in the cache, and is copied out only if another wave follows.
        self._last_wave = PrefixTree()

    def close(self) -> None:
        super().close()
        self._forget()
        self._cache, self._fixed_step = self._model.empty_cache(0), None

    def _waves(self, prompts: Sequence[Sequence[int]], limit: int) -> Iterator[tuple[PrefixTree, list[int]]]:
        """Each wave's prompts, and the node at which each of them ends."""
        most, tokens = (FIXED_WAVE, FIXED_WAVE_TOKENS) if self._fixed_shapes else (WAVE, WAVE_TOKENS)
        most = min(most, max((FIXED_WAVE_REPLY_TOKENS if self._fixed_shapes else WAVE_REPLY_TOKENS) // limit, 1))
        tree, ends = PrefixTree(), list[int]()
        for prompt in prompts:
            if ends and (len(ends) == most or len(tree) + tree.growth(prompt) - ends[0] > tokens):
                yield tree, ends
                tree, ends = PrefixTree(), []
            ends.append(tree.add(prompt)[-1])
        if ends:
            yield tree, ends

    def _sample_wave(self, tree: PrefixTree, ends: list[int], decoding: Decoding) -> list[Completion]:
        if self._last_wave:
            self._earlier.remember(self._last_wave, self._cache)
            self._last_wave = PrefixTree()
        self._reserve(len(tree) + len(ends) * decoding.max_new_tokens)
        tips = list(dict.fromkeys(ends))
        hidden_states, seen = self._prefill(tree, tips), tree.visibility(tips).to(self._model.device)
        # The row of each completion that is still going.
        rows = {index: tips.index(end) for index, end in enumerate(ends)}
        tokens: list[list[int]] = [[] for _ in ends]
        logprobs: list[list[float]] = [[] for _ in ends]
        chances = [next(self._chances) for _ in ends]
        while rows:
            uniform = self._tensor([[chances[index].random()] for index in rows])
            logits = self._model.logits(hidden_states)
            drawn = _draw(logits, self._tensor(list(rows.values())), decoding.temperature, uniform)
            branches: dict[tuple[int, int], int] = {}
            for (index, row), token, logprob in zip(list(rows.items()), *drawn, strict=True):
                tokens[index].append(token)
                logprobs[index].append(logprob)
                if token in decoding.stop_ids or len(tokens[index]) == decoding.max_new_tokens:
                    del rows[index]
                else:
                    rows[index] = branches.setdefault((row, token), len(branches))
            if branches:
                tips = [tree.append(tips[row], token) for row, token in branches]
                hidden_states, seen = self._extend(tree, tips, seen[[row for row, _ in branches]])
        self._last_wave = tree
        return [decoding.completion(*each) for each in zip(tokens, logprobs, strict=True)]

    def _prefill(self, tree: PrefixTree, tips: list[int]) -> Tensor:
        """The hidden states of the tips, which the cache does not hold even if it has their keys."""
        known = self._earlier.recall(tree, self._cache) - set(tips)
        nodes = [node for node in range(len(tree)) if node not in known]
        size, states = FIXED_CHUNK if self._fixed_shapes else CHUNK, []
        for chunk in (nodes[start : start + size] for start in range(0, len(nodes), size)):
            seen = tree.visibility(chunk)[:, : chunk[-1] + 1].to(self._model.device)
            states.append(self._model.hidden_states(self._cache, *self._numbers(tree, chunk), seen))
        return torch.cat(states)[[nodes.index(tip) for tip in tips]]

    def _extend(self, tree: PrefixTree, tips: list[int], inherited: Tensor) -> tuple[Tensor, Tensor]:
        """The tips are the tree's newest nodes, and each sees itself and what its parent saw."""
        seen = torch.cat([inherited, torch.eye(len(tips), dtype=torch.bool, device=inherited.device)], dim=1)
        if not self._fixed_shapes:
            return self._model.hidden_states(self._cache, *self._numbers(tree, tips), seen), seen
        self._fixed_step = self._fixed_step or FixedStep(self._model, self._cache, FIXED_WAVE)
        return self._fixed_step(*self._numbers(tree, tips), seen), seen

    def _numbers(self, tree: PrefixTree, nodes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Their tokens, positions and slots."""
        rows = [[tree.tokens[node] for node in nodes], [tree.positions[node] for node in nodes], nodes]
        tokens, positions, slots = self._tensor(rows)
        return tokens, positions, slots

    def _reserve(self, slots: int) -> None:
        # Strictly more, because a fixed step needs a spare slot.
        if self._cache.size(-2) <= slots:
            # The old one goes first, so that both are never held.
            self._cache, self._fixed_step = self._model.empty_cache(0), None
            self._cache = self._model.empty_cache((slots // SLOT_BLOCK + 1) * SLOT_BLOCK)

    def _tensor(self, numbers: Sequence[object]) -> Tensor:
        return torch.tensor(numbers, device=self._model.device)


def _draw(logits: Tensor, rows: Tensor, temperature: float, uniform: Tensor) -> tuple[list[int], list[float]]:
    """One token for each entry of `rows`, and its log-probability."""
    logprobs = logits.div_(temperature or 1).log_softmax(-1)
    if temperature:
        # Inverting the distribution takes one random number a draw. `multinomial` takes one for every token.
        cumulative = logprobs.exp().cumsum_(-1)[rows]
        targets = (1 - uniform) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, targets)[:, 0].clamp_(max=logits.size(-1) - 1)
    else:
        tokens = logits.argmax(-1)[rows]
    return tokens.tolist(), logprobs[rows, tokens].tolist()
