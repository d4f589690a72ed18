"""Keeps a released name importable from the module that it has left."""

import sys
from pkgutil import resolve_name
from typing import Any


def moved_from(module: str, **homes: str) -> None:
    """Each home is `package.module:name`. It is imported on first use, since it may import the old module in turn."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return resolve_name(homes[name])

    vars(sys.modules[module])["__getattr__"] = find
