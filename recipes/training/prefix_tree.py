"""Sequences packed into one row, in which a shared beginning appears once."""

from collections.abc import Iterable, Sequence

import torch

ROOT = -1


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
