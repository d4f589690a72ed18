"""Whether a recipe may name an environment. No library and no third party's code runs here."""

from typing import Any

from environments.adapters.reasoning_gym_families import family_problem
from environments.adapters.registry import adapter_names, no_such_adapter
from environments.adapters.textarena.games import game_problem


def source_problem(adapter: str, name: str, settings: dict[str, Any]) -> str | None:
    if adapter not in adapter_names():
        return no_such_adapter(adapter)
    if adapter == "textarena":
        return game_problem(name)
    return family_problem(name, settings) if adapter == "reasoning_gym" else None
