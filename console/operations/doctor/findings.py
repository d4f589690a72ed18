from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from console.services.errors import ServiceError


class Concern(Exception):
    """Worth the operator's attention, though the console works."""


@dataclass(frozen=True)
class Finding:
    name: str
    result: Literal["passed", "warning", "failed", "skipped"]
    detail: str


def examine(name: str, check: Callable[[], str]) -> Finding:
    """A check returns what it found, or raises. No fault may end the examination, since faults are what it is for."""
    try:
        return Finding(name, "passed", check())
    except Concern as concern:
        return Finding(name, "warning", str(concern))
    except ServiceError as error:
        return Finding(name, "failed", str(error))
    except Exception as error:
        return Finding(name, "failed", f"{type(error).__name__}: {error}".partition("\n")[0])
