"""A package is one tar file: a lock with every distribution's hash, the wheels that were built, and plain files.

A recipe names it by its SHA-256, in `settings.package`.
"""

import re
from collections.abc import Mapping
from typing import Any

PACKAGE_SETTING = "package"
# A job finds each at `$HELDOUT_INPUTS/packages/SHA256.tar`.
PACKAGES_INPUT = "packages"
# As PEP 751 has it.
LOCK = "pylock.toml"
# Such as "3.12".
PYTHON_FILE = ".python-version"
WHEELS = "wheels"
# A folder that is no Python project. The host finds it at `$HELDOUT_PACKAGE`, which is on its `sys.path`.
FILES = "files"
PYTHON_VERSION = r"3\.(1[1-9]|[2-9][0-9])"


def package_in(settings: Mapping[str, Any]) -> str | None:
    value = settings.get(PACKAGE_SETTING)
    return value if isinstance(value, str) and re.fullmatch(r"[0-9a-f]{64}", value) else None


def own_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What the adapter gets."""
    return {name: value for name, value in settings.items() if name != PACKAGE_SETTING or not package_in(settings)}


def file_name(sha256: str) -> str:
    return f"{sha256}.tar"
