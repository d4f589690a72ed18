"""Keys and values from earlier waves, so that a conversation's next turn computes only its new tokens."""

import torch
from torch import Tensor

from recipes.training.prefix_tree import ROOT, PrefixTree

CPU_BYTES = 2 * 2**30
GPU_SHARE = 0.1
# Of a cache, whose shape is [layer, head, slot, width].
SLOTS = 2


class PrefixCache:
    """A node's number is its slot, here as in a wave's cache. When it is full it starts afresh."""

    def __init__(self) -> None:
        self._tree = PrefixTree()
        self._stored: Tensor | None = None

    def remember(self, wave: PrefixTree, cache: Tensor) -> None:
        if self._stored is None:
            self._stored = _room_like(cache)
        slots = self._slots_of(wave)
        if len(self._tree) + len(wave) - len(slots) > self._stored.size(SLOTS):
            self._tree, slots = PrefixTree(), {}
        first, slots[ROOT] = len(self._tree), ROOT
        new = [node for node in range(len(wave)) if node not in slots][: self._stored.size(SLOTS) - first]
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
        to_layer.index_copy_(SLOTS - 1, writes, from_layer.index_select(SLOTS - 1, reads))
