from typing import Any

from environments.adapters.base import Adapter, Options


class DesktopAdapter(Adapter):
    def media(self, name: str, settings: dict[str, Any]) -> list[str]:
        return ["image"]


ADAPTER = DesktopAdapter(
    name="desktop",
    environment="environments.adapters.desktop.adapter:Desktop",
    judge="environment",
    replies="move",
    default_name="errands",
    names=("errands",),
    settings_model=Options,
    programs=("Xvfb", "xdotool"),
    needs_sandbox=True,
)
