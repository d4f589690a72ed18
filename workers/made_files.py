"""Tells the files that a job made from its code, caches and logins. It needs no database."""

import json
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from time import time

from heldout.files import has_credentials_name, matches
from runs.runtimes.files import stamp_of, walk
from runs.runtimes.folder import RunFolder

# What tools make again by themselves.
CACHES = ("__pycache__", ".git", "node_modules", "*.egg-info", "torchinductor_*")
CACHE_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG")
# Downloads, compiled kernels and installed packages, by their paths in the job's home.
HOME_CACHES = (".cache", ".triton", ".nv", ".cupy", ".ccache", ".npm", ".local/lib/python*", ".local/share/uv")
MAX_LOGIN_BYTES = 64 * 1024


def made_files(folder: RunFolder) -> Iterator[Path]:
    """What the job wrote, apart from caches and the logins that tools saved in its home."""
    code = json.loads(folder.code_listing.read_bytes()) if folder.code_listing.exists() else {}
    for root in (folder.work, folder.home, folder.temporary):

        def is_wanted(path: str, root: Path = root) -> bool:
            is_home_cache = root == folder.home and any(matches(cache, path) for cache in HOME_CACHES)
            return not (is_home_cache or _is_cache(root / path))

        for path, status in walk(root, is_wanted):
            is_code = root == folder.work and code.get(path) == stamp_of(status)
            is_login = root != folder.work and _is_login(path, status)
            if stat.S_ISREG(status.st_mode) and not (is_code or is_login) and is_wanted(path):
                yield root / path


def keep_only(root: Path, files: Collection[Path]) -> None:
    for path, status in walk(root):
        if not stat.S_ISDIR(status.st_mode) and root / path not in files:
            with suppress(OSError):
                (root / path).unlink()


def written_at(status: os.stat_result) -> datetime:
    """A job can give a file any time at all."""
    return datetime.fromtimestamp(min(max(status.st_mtime, 0), time()), UTC)


def _is_cache(path: Path) -> bool:
    is_named = any(fnmatchcase(path.name, name) for name in CACHES)
    return is_named or any(os.path.lexists(path / mark) for mark in CACHE_MARKS)


def _is_login(path: str, status: os.stat_result) -> bool:
    """Such as `.netrc`. Storing all of a run's files must not hand one to the team's viewers."""
    return path.startswith(".") and has_credentials_name(path) and status.st_size <= MAX_LOGIN_BYTES
