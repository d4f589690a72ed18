from environments.adapters.base import Adapter

ADAPTER = Adapter(
    name="miniwob",
    environment="environments.adapters.miniwob.adapter:MiniWoB",
    libraries=("miniwob", "playwright"),
    judge="environment",
    replies="move",
    shares_defaults=True,
)
