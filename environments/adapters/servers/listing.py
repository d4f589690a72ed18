"""The numbered tasks of a server that has splits. Both protocols list them by the same routes."""

from collections.abc import Iterator
from itertools import zip_longest
from random import Random
from typing import Any

from environments.adapters.servers.http import Server
from environments.adapters.servers.options import ServerOptions
from environments.episodes import EnvironmentFailure, Split
from runs.protocol.digests import digest_of

LARGEST_SPLIT = 1_000_000


class Listing:
    """It asks only how many tasks there are. A list of them would hold their answers."""

    def __init__(self, server: Server, root: str, options: ServerOptions) -> None:
        types = {split["name"]: split.get("type") for split in server.ask(f"{root}/splits")}
        uses = options.splits or _uses(types)
        if unknown := uses.keys() - types.keys():
            raise EnvironmentFailure(f"The server has no split {min(unknown)}. It has: {', '.join(types)}.")
        self._splits = {name: None if use == "by_content" else Split(use) for name, use in sorted(uses.items())}
        self._sizes = {name: server.ask(f"{root}/num_tasks", {"split": name})["num_tasks"] for name in self._splits}

    def places(self, seed: int) -> Iterator[tuple[dict[str, Any], Split | None]]:
        """Each task's split and index on the server, and its split here. The splits take turns, each shuffled."""
        orders = [Random(seed).sample(range(size), min(size, LARGEST_SPLIT)) for size in self._sizes.values()]
        for indices in zip_longest(*orders):
            for name, index in zip(self._sizes, indices, strict=True):
                if index is not None:
                    yield {"split": name, "index": index}, self._splits[name]


def hidden_state(fields: dict[str, Any], names: list[str]) -> str:
    """Only a digest, since the fields may be the answer."""
    if missing := set(names) - fields.keys():
        raise EnvironmentFailure(f"The task has no hidden field {min(missing)}. It has: {', '.join(fields)}.")
    return digest_of({name: fields[name] for name in names})[:16] if names else ""


def _uses(types: dict[str, str | None]) -> dict[str, Any]:
    def of_type(wanted: str) -> list[str]:
        return [name for name, kind in types.items() if kind == wanted]

    held_out = dict.fromkeys(of_type("test") or of_type("validation"), "held_out")
    return held_out | dict.fromkeys(of_type("train"), "training" if held_out else "by_content")
