from typing import Any

from pydantic import Field

from environments.adapters.base import Adapter, Options

# The published sizes of the test sets. An environment is named after the one that it holds out.
TEST_SETS = {"test_normal": 168, "test_challenge": 417}
WORLDS, OUTPUT_CHARACTERS = 8, 20_000


class AppWorldSettings(Options):
    # The most episodes to open at once.
    worlds: int = Field(WORLDS, ge=1, le=256)
    output_characters: int = Field(OUTPUT_CHARACTERS, ge=100, le=1_000_000)


class AppWorldAdapter(Adapter):
    def source(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        named = {"adapter": self.name, "name": name, "label": f"AppWorld: {name}"}
        return {**named, "settings": settings, "held_out_tasks": TEST_SETS[name]}


ADAPTER = AppWorldAdapter(
    name="appworld",
    environment="environments.adapters.appworld.adapter:AppWorld",
    package="appworld",
    judge="environment",
    default_name="test_normal",
    names=tuple(TEST_SETS),
    settings_model=AppWorldSettings,
    folder="appworld",
)
