"""Where the CPU sampler keeps keys and values, and attention over them.

A cache has the shape [layer, keys or values, head, token, width]. Its keys are already rotated, so attention may take
them in any order, and in parts. Attention is two plain products, which in bfloat16 take half the time of torch's fused
kernel. Query heads that share a key head go in as its rows, so that its keys are read once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from training.samplers.base import Request
from training.samplers.model import SamplingModel

TOKEN_DIM = 3
# Prompt tokens that go through the model together, and through one attention.
CHUNK = 512
PIECE = 128
# A part of a prompt is read in place, and not copied to its rows, once its copies would come to this many tokens.
# Reading those takes about as long as the further products do.
SHARED_TOKENS = 1024
# The least by which the rows' caches grow.
GROWTH = 32


@dataclass(eq=False)
class Segment:
    """A node of a radix tree of tokens. Children are found by their first token."""

    tokens: list[int]
    cache: Tensor
    children: dict[int, "Segment"] = field(default_factory=dict)

    def split(self, length: int) -> "Segment":
        """Returns the first `length` tokens as the parent of the rest. Both are views, and this segment stays whole."""
        rest = Segment(self.tokens[length:], self.cache[..., length:, :], self.children)
        return Segment(self.tokens[:length], self.cache[..., :length, :], {rest.tokens[0]: rest})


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
                for start in range(0, len(new.tokens), PIECE):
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
            new.cache.copy_(cache[..., -len(new.tokens) :, :])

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
    """A part of a new segment."""

    def __init__(self, path: list[Segment], segment: Segment, start: int) -> None:
        self.tokens = segment.tokens[start : start + PIECE]
        first = start + sum(len(each.tokens) for each in path)
        self.positions = range(first, first + len(self.tokens))
        self._seen = [*(each.cache for each in path), segment.cache[..., : start + len(self.tokens), :]]
        self._written = self._seen[-1][..., start:, :].movedim(TOKEN_DIM, 1)
        self._mask = torch.full((len(self.tokens),) * 2, -torch.inf, dtype=segment.cache.dtype).triu_(1)[:, None]

    def attend(self, layer: int, queries: Tensor, new: Tensor) -> Tensor:
        self._written[layer] = new
        keys, values = torch.cat([cache[layer] for cache in self._seen], dim=2)
        scores = torch.bmm(queries.transpose(0, 1).flatten(1, 2), keys.mT)
        scores.unflatten(1, (len(queries), -1))[..., -len(queries) :] += self._mask
        return torch.bmm(scores.softmax(-1), values).unflatten(1, (len(queries), -1)).transpose(0, 1)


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
        # [layer, keys or values, row, head, token, width]
        self._caches = torch.empty(self._shape(0))[:, :, None][:, :, :0]

    def join(self, groups: list[list[Request]], paths: list[list[Segment]], origin: PrefixCache) -> None:
        readers = Counter[Segment]()
        for row in self.rows:
            for segment in row.shared:
                readers[segment] += len(row.requests)
        for requests, path in zip(groups, paths, strict=True):
            for segment in path:
                readers[segment] += len(requests)
        first, copies = len(self.rows), []
        for requests, path in zip(groups, paths, strict=True):
            shared = [segment for segment in path if len(segment.tokens) * readers[segment] >= SHARED_TOKENS]
            for segment in shared:
                # A product would copy it at every step.
                segment.cache = segment.cache.contiguous()
            copies.append([segment.cache for segment in path if segment not in shared])
            self.rows.append(Row(requests, origin, shared, sum(cache.size(TOKEN_DIM) for cache in copies[-1])))
        self._make_room(first)
        for index, caches in enumerate(copies, first):
            parts = self.cache(index).split([cache.size(TOKEN_DIM) for cache in caches], TOKEN_DIM)
            for part, cache in zip(parts, caches, strict=True):
                part.copy_(cache)

    def cache(self, index: int) -> Tensor:
        return self._caches[:, :, index, :, : self.rows[index].length]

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
        self._make_room(len(self.rows))
        firsts = [row.requests[0] for row in self.rows]
        attend = _Step(self.rows, self._caches[:, :, : len(firsts)], model.sharing)
        for row in self.rows:
            row.length += 1
        tokens = [(each.token_ids or each.prompt)[-1] for each in firsts]
        positions = [len(each.prompt) + len(each.token_ids) - 1 for each in firsts]
        return model.logits(model.hidden_states(tokens, positions, attend))

    def _copy(self, source: int, target: int, requests: list[Request]) -> None:
        self.rows[target] = replace(self.rows[source], requests=requests)
        self.cache(target).copy_(self.cache(source))

    def _make_room(self, filled: int) -> None:
        """For each request to have a row, and each row one more token. A product reads all of it, so it stays small."""
        old, rows = self._caches, sum(len(row.requests) for row in self.rows)
        tokens = max(row.length for row in self.rows) + 1
        wanted = math.ceil(1.2 * tokens / GROWTH) * GROWTH
        if rows <= old.size(2) and tokens <= old.size(-2) <= 1.5 * wanted:
            return
        layers, both, *head = self._shape(wanted)
        # numpy's zeros take memory only where they are written.
        zeros = np.zeros(layers * both * rows * math.prod(head) * self._dtype.itemsize, np.uint8)
        self._caches = torch.from_numpy(zeros).view(self._dtype).view(layers, both, rows, *head)
        kept = min(wanted, old.size(-2))
        self._caches[:, :, :filled, :, :kept] = old[:, :, :filled, :, :kept]


class _Step:
    """Attention for one new token in each row. One softmax takes its own tokens' scores and then the shared ones."""

    def __init__(self, rows: list[Row], caches: Tensor, sharing: int) -> None:
        self._places = (torch.arange(len(rows)), torch.tensor([row.length for row in rows]))
        self._written = caches.permute(0, 2, 4, 1, 3, 5).unbind()
        self._keys, self._values = caches[:, 0].flatten(1, 2).mT.unbind(), caches[:, 1].flatten(1, 2).unbind()
        self._own = caches.size(-2)
        unseen = torch.arange(self._own) > self._places[1][:, None, None, None]
        self._mask = torch.zeros_like(unseen, dtype=caches.dtype).masked_fill_(unseen, -torch.inf)
        readers = defaultdict(list)
        for index, row in enumerate(rows):
            for segment in row.shared:
                readers[segment].append(index)
        ends = torch.full((len(rows),), self._own)
        self._shared = []
        for segment, indices in readers.items():
            start = int(ends[indices].max())
            ends[indices] = end = start + len(segment.tokens)
            self._shared.append((torch.tensor(indices), slice(start, end), segment.cache))
        self._scores = caches.new_full((len(rows), caches.size(3), sharing, int(ends.max())), -torch.inf)

    def __call__(self, layer: int, queries: Tensor, new: Tensor) -> Tensor:
        self._written[layer].index_put_(self._places, new)
        own = torch.bmm(queries.flatten(0, 1), self._keys[layer]).view(*queries.shape[:-1], -1)
        torch.add(own, self._mask, out=self._scores[..., : self._own])
        for rows, columns, cache in self._shared:
            self._scores[..., columns].index_copy_(0, rows, _shared_product(queries, rows, cache[layer, 0].mT))
        chances = self._scores.softmax(-1)
        attended = torch.bmm(chances[..., : self._own].flatten(0, 1), self._values[layer]).view_as(queries)
        for rows, columns, cache in self._shared:
            attended.index_add_(0, rows, _shared_product(chances[..., columns], rows, cache[layer, 1]))
        return attended


def _shared_product(by_row: Tensor, rows: Tensor, by_head: Tensor) -> Tensor:
    """Those rows of [row, head, query, n], each times the same [head, n, m]."""
    product = torch.bmm(by_row.index_select(0, rows).transpose(0, 1).flatten(1, 2), by_head)
    return product.unflatten(1, (len(rows), -1)).transpose(0, 1)
