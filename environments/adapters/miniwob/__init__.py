from typing import Any

from environments.adapters.base import Adapter

# After a page's name, it has the model see that page.
SCREENSHOTS = ".screenshots"


class MiniWoBAdapter(Adapter):
    def media(self, name: str, settings: dict[str, Any]) -> list[str]:
        return ["image"] if name.endswith(SCREENSHOTS) else []


ADAPTER = MiniWoBAdapter(
    name="miniwob",
    environment="environments.adapters.miniwob.adapter:MiniWoB",
    libraries=("miniwob", "playwright"),
    judge="environment",
    replies="move",
    shares_defaults=True,
)
