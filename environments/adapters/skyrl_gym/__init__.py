"""SkyRL-Gym's environments, and the settings that SkyRL's trainer would give them."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from environments.adapters.gyms import EntryPoint
from environments.adapters.rows import RowAdapter, RowOptions


class SkyRLOptions(RowOptions):
    # Registered under the recipe's name, as a training script does with `skyrl_gym.register`.
    entry_point: EntryPoint | None = None
    # SkyRL's `environment.skyrl_gym.NAME` and `generator.max_turns`, with their defaults.
    env_config: dict[str, Any] = {}
    max_turns: Annotated[int, Field(ge=1, le=10_000)] = 1

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.train_data or self.val_data):
            raise ValueError("SkyRL-Gym ships no tasks, so train_data must name a Parquet or JSON file in the package")
        return self


ADAPTER = RowAdapter(
    name="skyrl_gym",
    environment="environments.adapters.skyrl_gym.adapter:SkyRLGym",
    package="skyrl-gym",
    requirements=("datasets",),
    judge="environment",
    settings_model=SkyRLOptions,
    offer=("Frameworks", "A SkyRL-Gym environment"),
)
