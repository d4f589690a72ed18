"""GEM's environments, by their ids in its registry."""

import re
from typing import Any, Literal

from environments.adapters.base import Adapter
from environments.adapters.gyms import EntryPoint, GymOptions


class GemOptions(GymOptions):
    # Registered under the recipe's name, as with `gem.register`.
    entry_point: EntryPoint | None = None
    # For `gem.make`.
    arguments: dict[str, Any] = {}
    # GEM's other wrappers lay out the conversation, which the chat template does here, or need a search server.
    wrappers: list[
        Literal["python_tool", "python_tool_no_int_reward", "python_tool_no_int_reward_last_line_error"]
    ] = []
    # The environment's attributes that tell apart tasks with one opening.
    hidden: list[str] = []


def slug(name: str) -> str:
    """An id as the catalog can hold it."""
    return re.sub(r"[^a-z0-9._]", "-", name.lower())


def is_benchmark(name: str) -> bool:
    return slug(name).startswith("eval-")


class GemAdapter(Adapter):
    def source(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        fields = {"adapter": self.name, "name": name, "label": f"GEM: {name}", "settings": settings}
        return fields | {"evaluation_only": True} if is_benchmark(name) else {}


ADAPTER = GemAdapter(
    name="gem",
    environment="environments.adapters.gem.adapter:Gem",
    package="gem-llm",
    # GEM imports these without requiring them.
    requirements=("datasets", "pylatexenc", "requests"),
    judge="environment",
    settings_model=GemOptions,
    offer=("Frameworks", "A GEM environment"),
)
