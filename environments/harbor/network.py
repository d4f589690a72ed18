"""A task's network: the hosts that it declares, through the filtering proxy, if the operator allows."""

import ipaddress
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from runs.runtimes.egress import Proxy, operators_proxy
from runs.runtimes.environment import TASK_NETWORK_VARIABLE

ANY_HOST = "*"
NOT_ALLOWED = f"The task was checked with a network, and this worker gives tasks none. See {TASK_NETWORK_VARIABLE}."


def is_allowed() -> bool:
    return os.environ.get(TASK_NETWORK_VARIABLE, "").lower() in ("1", "true", "yes")


def task_proxy(hosts: Callable[[], Sequence[str]]) -> Proxy:
    """`hosts` is asked at each connection, since a task may declare others for its tests than for the agent."""
    proxy = operators_proxy()
    proxy.is_declared = lambda host: any(_covers(entry, host) for entry in hosts())
    return proxy


def _covers(entry: str, host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry)
    return fnmatchcase(host.lower().rstrip("."), entry.lower().rstrip("."))
