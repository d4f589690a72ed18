"""Adapters by name: Heldout's own, and those that installed packages name in an entry point."""

from importlib import metadata
from pkgutil import resolve_name
from typing import Any

from environments.episodes import Environment, EnvironmentFailure
from environments.graders import Grader

ENTRY_POINTS = "heldout.environments"
ADAPTERS = {
    "harbor": "environments.harbor.adapter:HarborEnvironment",
    "miniwob": "environments.adapters.miniwob.adapter:MiniWoB",
    "open_reward_standard": "environments.adapters.servers.open_reward_standard:OpenRewardStandard",
    "openenv": "environments.adapters.servers.openenv:OpenEnv",
    "reasoning_gym": "environments.adapters.reasoning_gym:ReasoningGym",
    "task_set": "environments.task_sets.adapter:TaskSetEnvironment",
    "textarena": "environments.adapters.textarena.adapter:TextArena",
}


def adapter_names() -> list[str]:
    """This reads packages' metadata and runs none of their code."""
    return sorted({*ADAPTERS, *metadata.entry_points(group=ENTRY_POINTS).names})


def no_such_adapter(adapter: str) -> str:
    return f"No adapter is named {adapter!r}. These are installed: {', '.join(adapter_names())}."


def adapter_class(adapter: str) -> Any:
    """Outside the host process, call this only for one of `ADAPTERS`. No package can replace one of those."""
    if adapter in ADAPTERS:
        return resolve_name(ADAPTERS[adapter])
    for entry_point in metadata.entry_points(group=ENTRY_POINTS, name=adapter):
        return entry_point.load()
    raise EnvironmentFailure(no_such_adapter(adapter))


def open_environment(adapter: str, name: str, settings: dict[str, Any], grader: Grader | None) -> Environment:
    """In this process. A job uses `HostedEnvironment`."""
    return adapter_class(adapter)(name, settings, grader)
