"""Where the CPU sampler keeps keys and values, and attention over them.

A cache has the shape [layer, key heads then value heads, token, width]. Its keys are already rotated, so attention
may take them in any order, and in parts.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from training.samplers.base import Request
from training.samplers.model import SamplingModel

# Prompt tokens that go through the model together, which bounds the size of their attention mask.
CHUNK = 512
# A part of a prompt is read in place, and not copied to its rows, once its copies would come to this many tokens.
# Reading those takes as long as one more call of attention does.
SHARED_TOKENS = 1024

# Unlike the public function it also gives each softmax's denominator, by which the parts are combined.
_attention = torch._scaled_dot_product_flash_attention_for_cpu


@dataclass(eq=False)
class Segment:
    """A node of a radix tree of tokens. Children are found by their first token."""

    tokens: list[int]
    cache: Tensor
    children: dict[int, "Segment"] = field(default_factory=dict)

    def split(self, length: int) -> "Segment":
        """Returns the first `length` tokens as the parent of the rest. Both are views, and this segment stays whole."""
        rest = Segment(self.tokens[length:], self.cache[:, :, length:], self.children)
        return Segment(self.tokens[:length], self.cache[:, :, :length], {rest.tokens[0]: rest})


class PrefixCache:
    """Prompts and finished replies under one version of the weights. No token of them is computed twice."""

    def __init__(self, model: SamplingModel) -> None:
        self._model = model
        self._first: dict[int, Segment] = {}
        self.size = 0

    def prefill(self, prompts: Sequence[list[int]]) -> list[list[Segment]]:
        """The segments of each prompt, computed where they were missing."""
        pieces: list[_Piece] = []
        for prompt in prompts:
            path = self._find(prompt)
            if new := self._extend(path, prompt):
                for start in range(0, len(new.tokens), CHUNK):
                    piece = _Piece(path, new, start)
                    if sum(len(each.tokens) for each in (*pieces, piece)) > CHUNK:
                        self._compute(pieces)
                        pieces = []
                    pieces.append(piece)
        if pieces:
            self._compute(pieces)
        # Afresh, since a later prompt may have split an earlier one.
        return [self._find(prompt) for prompt in prompts]

    def remember(self, tokens: list[int], cache: Tensor) -> None:
        """`cache` ends with the last of the tokens, and reaches back to those that are already here."""
        if new := self._extend(self._find(tokens), tokens):
            new.cache.copy_(cache[:, :, -len(new.tokens) :])

    def _find(self, tokens: list[int]) -> list[Segment]:
        """The segments that are here of the tokens' beginning."""
        path, children, start = [], self._first, 0
        while start < len(tokens) and (segment := children.get(tokens[start])):
            wanted = tokens[start : start + len(segment.tokens)]
            if wanted != segment.tokens:
                differing = (index for index, token in enumerate(wanted) if token != segment.tokens[index])
                segment = children[tokens[start]] = segment.split(next(differing, len(wanted)))
            path.append(segment)
            children, start = segment.children, start + len(segment.tokens)
        return path

    def _extend(self, path: list[Segment], tokens: list[int]) -> Segment | None:
        """A segment, still to be filled, for the tokens that come after the path."""
        if not (rest := tokens[sum(len(segment.tokens) for segment in path) :]):
            return None
        new = Segment(rest, torch.empty(self._model.cache_shape(len(rest)), dtype=self._model.dtype))
        (path[-1].children if path else self._first)[rest[0]] = new
        self.size += len(rest)
        return new

    def _compute(self, pieces: list["_Piece"]) -> None:
        sizes = [len(piece.tokens) for piece in pieces]

        def attend(layer: int, queries: Tensor, new: Tensor) -> Tensor:
            parts = zip(pieces, queries.split(sizes), new.split(sizes), strict=True)
            return torch.cat([piece.attend(layer, *own) for piece, *own in parts])

        tokens = [token for piece in pieces for token in piece.tokens]
        self._model.hidden_states(tokens, [position for piece in pieces for position in piece.positions], attend)


class _Piece:
    """A chunk of a new segment."""

    def __init__(self, path: list[Segment], segment: Segment, start: int) -> None:
        self.tokens = segment.tokens[start : start + CHUNK]
        first = start + sum(len(each.tokens) for each in path)
        self.positions = range(first, first + len(self.tokens))
        self._seen = [*(each.cache for each in path), segment.cache[:, :, : start + len(self.tokens)]]
        self._written = self._seen[-1][:, :, start:].transpose(1, 2)
        shape = (len(self.tokens), self.positions.stop)
        self._mask = torch.full(shape, -torch.inf, dtype=segment.cache.dtype).triu_(first + 1)

    def attend(self, layer: int, queries: Tensor, new: Tensor) -> Tensor:
        self._written[layer] = new
        keys, values = torch.cat([cache[layer] for cache in self._seen], dim=1)[None].chunk(2, dim=1)
        queries = queries.transpose(0, 1)[None]
        attended = functional.scaled_dot_product_attention(queries, keys, values, self._mask, enable_gqa=True)
        return attended[0].transpose(0, 1)


@dataclass
class Row:
    """Requests that are equal so far. Its last token has not been through the model."""

    requests: list[Request]
    # What its prompt came from.
    origin: PrefixCache
    # The parts of its prompt that it reads in place. The others are in its own cache.
    shared: list[Segment]
    # The tokens in its own cache.
    length: int


class Batch:
    """The rows that are being decoded. Each has a cache of its own, and attends to no other row's."""

    def __init__(self, model: SamplingModel) -> None:
        self.rows: list[Row] = []
        self._shape, self._dtype = model.cache_shape, model.dtype
        # [row, layer, head, token, width]
        self._caches = torch.empty(0, *self._shape(0))

    def join(self, groups: list[list[Request]], paths: list[list[Segment]], origin: PrefixCache) -> None:
        readers: dict[Segment, int] = defaultdict(int)
        for row in self.rows:
            for segment in row.shared:
                readers[segment] += len(row.requests)
        for requests, path in zip(groups, paths, strict=True):
            for segment in path:
                readers[segment] += len(requests)
        first, copies = len(self.rows), []
        for requests, path in zip(groups, paths, strict=True):
            shared = [segment for segment in path if len(segment.tokens) * readers[segment] >= SHARED_TOKENS]
            copies.append([segment.cache for segment in path if segment not in shared])
            self.rows.append(Row(requests, origin, shared, sum(cache.size(2) for cache in copies[-1])))
        self._make_room(first)
        for index, caches in enumerate(copies, first):
            for part, cache in zip(self.cache(index).split([each.size(2) for each in caches], 2), caches, strict=True):
                part.copy_(cache)

    def cache(self, index: int) -> Tensor:
        return self._caches[index, :, :, : self.rows[index].length]

    def regroup(self, branches: list[list[list[Request]]]) -> None:
        """Gives each row its groups of requests. It ends if it has none, and is copied if it has several."""
        forks = [(index, requests) for index, groups in enumerate(branches) for requests in groups[1:]]
        for row, groups in zip(self.rows, branches, strict=True):
            row.requests = groups[0] if groups else []
        for index in reversed(range(len(self.rows))):
            if not self.rows[index].requests:
                last = len(self.rows) - 1
                if index < last:
                    self._copy(last, index, self.rows[last].requests)
                    forks = [(index if source == last else source, requests) for source, requests in forks]
                self.rows.pop()
        for source, requests in forks:
            self.rows.append(self.rows[source])
            self._copy(source, len(self.rows) - 1, requests)

    def step(self, model: SamplingModel) -> Tensor:
        """Each row's last token goes through the model. Returns the logits of the next."""
        firsts = [row.requests[0] for row in self.rows]
        indices, slots = torch.arange(len(firsts)), torch.tensor([row.length for row in self.rows])
        caches = self._caches[: len(firsts), :, :, : int(slots.max()) + 1]
        unseen = torch.arange(caches.size(3)) > slots[:, None, None, None]
        mask = torch.zeros_like(unseen, dtype=self._dtype).masked_fill_(unseen, -torch.inf) if unseen.any() else None
        written, keys, values = (each.unbind(1) for each in (caches.transpose(2, 3), *caches.chunk(2, dim=2)))
        readers = defaultdict(list)
        for index, row in enumerate(self.rows):
            row.length += 1
            for segment in row.shared:
                readers[segment].append(index)
        shared = [(torch.tensor(rows), *segment.cache[:, None].chunk(2, dim=2)) for segment, rows in readers.items()]

        def attend(layer: int, queries: Tensor, new: Tensor) -> Tensor:
            written[layer].index_put_((indices, slots), new)
            # Query heads that share a key head go in as its rows, so that its keys are read once.
            queries = queries.unflatten(1, (keys[layer].size(1), -1))
            attended, scale = _attention(queries, keys[layer], values[layer], attn_mask=mask)
            for rows, shared_keys, shared_values in shared:
                _add_shared(attended, scale, rows, queries, shared_keys[layer], shared_values[layer])
            return attended

        tokens = [(each.token_ids or each.prompt)[-1] for each in firsts]
        positions = [len(each.prompt) + len(each.token_ids) - 1 for each in firsts]
        return model.logits(model.hidden_states(tokens, positions, attend))

    def _copy(self, source: int, target: int, requests: list[Request]) -> None:
        self.rows[target] = replace(self.rows[source], requests=requests)
        self.cache(target).copy_(self.cache(source))

    def _make_room(self, filled: int) -> None:
        """For every request to get a row of its own and to reach its limit, so that no step moves a cache."""
        old = self._caches
        ends = [row.length + each.tokens_left for row in self.rows for each in row.requests]
        if len(ends) <= len(old) and max(ends) <= old.size(3):
            return
        shape = (max(len(ends), len(old)), *self._shape(max(ends)))
        # Zeros that take memory only where they are written.
        pages = mmap.mmap(-1, math.prod(shape) * self._dtype.itemsize, flags=mmap.MAP_PRIVATE)
        self._caches = torch.frombuffer(pages, dtype=self._dtype).view(shape)
        for index, row in enumerate(self.rows[:filled]):
            self.cache(index).copy_(old[index, :, :, : row.length])


def _add_shared(attended: Tensor, scale: Tensor, rows: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> None:
    """Extends those rows' attention, and the logarithm of its denominator, by keys that they share."""
    more, more_scale = _attention(queries.transpose(0, 1).index_select(1, rows).flatten(1, 2)[None], keys, values)
    more, more_scale = (each[0].unflatten(1, (len(rows), -1)).transpose(0, 1) for each in (more, more_scale))
    own_scale = scale.index_select(0, rows)
    share = (more_scale - own_scale).sigmoid_()[..., None].to(more.dtype)
    attended.index_copy_(0, rows, attended.index_select(0, rows).lerp_(more, share))
    scale.index_copy_(0, rows, torch.logaddexp(own_scale, more_scale))
