from environments.adapters.base import Adapter

ADAPTER = Adapter(
    name="openenv",
    environment="environments.adapters.openenv.adapter:OpenEnv",
    protocol="OpenEnv",
    offer=("Servers", "An OpenEnv server"),
)
