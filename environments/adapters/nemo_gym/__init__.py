"""NeMo Gym's resources servers, by the names of their folders."""

from typing import Any

from environments.adapters.rows import RowAdapter, RowOptions


class NemoGymOptions(RowOptions):
    # As on NeMo Gym's command line. By default, `resources_servers/NAME/configs/NAME.yaml`.
    config_paths: list[str] = []
    overrides: dict[str, Any] = {}
    # Which of the configuration's agents plays, if it has several.
    agent: str | None = None
    # The scripted player calls this tool, with `reference` as its arguments.
    reference_tool: str | None = None


ADAPTER = RowAdapter(
    name="nemo_gym",
    environment="environments.adapters.nemo_gym.adapter:NemoGym",
    package="nemo-gym",
    python="3.13",
    judge="environment",
    settings_model=NemoGymOptions,
    offer=("Frameworks", "A NeMo Gym resources server"),
)
