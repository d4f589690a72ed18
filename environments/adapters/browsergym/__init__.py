"""BrowserGym's tasks, by their ids without `browsergym/`."""

from typing import Any, Literal

from environments.adapters.base import Adapter
from environments.adapters.gyms import EntryPoint, GymOptions


class BrowserGymOptions(GymOptions):
    # A task class, registered under the recipe's name as with `register_task`.
    entry_point: EntryPoint | None = None
    task_kwargs: dict[str, Any] = {}
    # The subsets of BrowserGym's `HighLevelActionSet`.
    actions: list[Literal["bid", "coord", "chat", "infeas", "nav", "tab", "miniwob_all"]] = ["bid"]
    screenshot: bool = False


class BrowserGymAdapter(Adapter):
    def media(self, name: str, settings: dict[str, Any]) -> list[str]:
        return ["image"] if settings.get("screenshot") else []


ADAPTER = BrowserGymAdapter(
    name="browsergym",
    environment="environments.adapters.browsergym.adapter:BrowserGym",
    package="browsergym-core",
    # BrowserGym's own setup clones MiniWoB++ for its pages, and this wheel holds them.
    requirements=("miniwob",),
    judge="environment",
    settings_model=BrowserGymOptions,
    offer=("Frameworks", "A BrowserGym task"),
)
