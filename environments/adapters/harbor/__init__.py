from typing import Any

from environments.adapters.base import Adapter
from environments.harbor.suite import generator as suite


class HarborAdapter(Adapter):
    def levels(self, name: str) -> dict[str, dict[str, Any]]:
        return {level: {"difficulty": level} for level in suite.LEVELS}

    def source(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        return suite.source(settings)


ADAPTER = HarborAdapter(
    name="harbor",
    environment="environments.adapters.harbor.adapter:HarborEnvironment",
    judge="environment",
    replies="harness",
    shares_defaults=True,
    reads_task_sets=True,
    default_name=suite.SUITE,
    settings_model=suite.SuiteSettings,
    offer=("Coding agents", "Heldout's file and data tasks, in a harness"),
)
