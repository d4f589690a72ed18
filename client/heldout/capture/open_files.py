"""The files that a job has open for writing, as Linux shows them. Elsewhere none are known."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def processes_with(variable: str, value: str) -> list[int]:
    entry, found = f"{variable}={value}".encode(), []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if entry in (path / "environ").read_bytes().split(b"\0"):
                found.append(int(path.name))
    return found


class OpenFiles:
    """Of the processes that have this variable. A file is known by its inode, since a sandbox has other paths."""

    def __init__(self, variable: str, value: str) -> None:
        self._mark = (variable, value)
        self._now: set[tuple[int, int]] = set()
        self._before: set[tuple[int, int]] = set()

    def look(self) -> None:
        # A job's death closes its files without finishing them.
        if pids := processes_with(*self._mark):
            self._before, self._now = self._now, {file for pid in pids for file in _written_by(pid)}

    def is_open(self, status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) in self._now

    def was_open(self, status: os.stat_result) -> bool:
        """At either of the last two looks, since a wrapper can outlive the process that was writing."""
        return self.is_open(status) or (status.st_dev, status.st_ino) in self._before


def _written_by(pid: int) -> Iterator[tuple[int, int]]:
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if link.lstat().st_mode & stat.S_IWUSR:
                    status = link.stat()
                    yield status.st_dev, status.st_ino
