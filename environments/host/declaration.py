"""Asks an adapter what it needs, before its host is started."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from environments.adapters.registry import ADAPTERS, adapter_class
from environments.episodes import EnvironmentFailure, Traits
from environments.host.process import HostProcess

# Importing a library can take long on a busy machine.
OPENING_SECONDS = 180


def traits_of(adapter: str, name: str, settings: dict[str, Any]) -> Traits:
    if adapter in ADAPTERS:
        return adapter_class(adapter).declare(name, settings)
    # A third party's code must not run in the caller, which may be the web process.
    host = HostProcess(Traits(), confine=False)
    arguments = {"adapter": adapter, "name": name, "settings": settings}
    host.send({"call": "declare", "arguments": [arguments]}, OPENING_SECONDS)
    answer = host.receive(OPENING_SECONDS)
    host.end()
    if "error" in answer:
        raise EnvironmentFailure(answer["error"])
    try:
        return TypeAdapter(Traits).validate_python(answer["value"])
    except ValidationError as error:
        raise EnvironmentFailure(f"The adapter {adapter} does not declare valid traits.") from error
