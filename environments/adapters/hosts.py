"""The servers that the operator allows. The console and each worker judge an address by their own list."""

import os
from typing import Any
from urllib.parse import SplitResult, urlsplit

HOSTS_VARIABLE = "HELDOUT_ENVIRONMENT_HOSTS"
ENDPOINT_HOSTS = "HELDOUT_ENDPOINT_HOSTS"
DEFAULT_PORTS = {"http": 80, "https": 443}


class AddressRefused(ValueError):
    """The message is a sentence for the user."""


def check_settings(settings: dict[str, Any]) -> None:
    """For any adapter's settings: a server's address is always under `url`."""
    if "url" in settings:
        allowed_address(settings["url"])


def allowed_hosts(variable: str) -> list[str]:
    return os.environ.get(variable, "").lower().replace(",", " ").split()


def allowed_address(url: object, variable: str = HOSTS_VARIABLE) -> SplitResult:
    """A listed host is allowed on every port, and `host:port` on that one. Names are compared, not what they mean."""
    address = _parsed(url)
    host = f"[{address.hostname}]" if ":" in str(address.hostname) else str(address.hostname)
    place = f"{host}:{port_of(address)}"
    if not {host, place} & set(allowed_hosts(variable)):
        raise AddressRefused(
            f"The {'environment server' if variable == HOSTS_VARIABLE else 'host'} {place} is not allowed. "
            f"The operator can add it to {variable}, on the console and on its workers."
        )
    return address


def port_of(address: SplitResult) -> int:
    return address.port or DEFAULT_PORTS[address.scheme]


def _parsed(url: object) -> SplitResult:
    refusal = AddressRefused("The server's url must look like http://host:8000 or https://host/path.")
    # Parsers disagree about where the host ends when there is a backslash, a space or a control character.
    if not (isinstance(url, str) and url.isascii() and url.isprintable()) or {*url} & {*"\\ ?#"}:
        raise refusal
    try:
        address = urlsplit(url.rstrip("/"))
        if address.scheme not in DEFAULT_PORTS or not address.hostname or address.port == 0:
            raise refusal
    except ValueError:
        raise refusal from None
    if "@" in address.netloc:
        raise AddressRefused("The server's url must hold no user name or password, because evidence keeps it.")
    return address
