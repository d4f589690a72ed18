"""Asks an adapter what it needs, before its host is started."""

from typing import Any

from environments.adapters.registry import BUILT_IN, adapter_class
from environments.episodes import EnvironmentFailure, Traits
from environments.host.process import HostProcess
from environments.host.wire import traits_from

# Importing a library can take long on a busy machine.
OPENING_SECONDS = 180


def traits_of(adapter: str, name: str, settings: dict[str, Any]) -> Traits:
    if adapter in BUILT_IN:
        return adapter_class(adapter).declare(name, settings)
    # A third party's code must not run in the caller, which may be the web process.
    host = HostProcess(Traits(), confine=False)
    arguments = {"adapter": adapter, "name": name, "settings": settings}
    host.send({"call": "declare", "arguments": [arguments]}, OPENING_SECONDS)
    answer = host.receive(OPENING_SECONDS)
    host.end()
    if "error" in answer:
        raise EnvironmentFailure(answer["error"])
    return traits_from(answer["value"])
