"""An append-only stream on disk. It is kept in segments, so that what has been delivered can be deleted."""

from __future__ import annotations

import errno
import os
import time
from pathlib import Path

SEGMENT_BYTES = 16 * 1024 * 1024
FULL_DISK_PAUSE = 0.2


class Spool:
    """One process appends, and another reads. A segment is named after its offset, and no append spans two."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, data: bytes) -> None:
        """Waits while the disk is full: the job then blocks on its pipe, and nothing is dropped."""
        rest = memoryview(data)
        segment = self._segment_to_write()
        while rest:
            try:
                with segment.open("ab", buffering=0) as file:
                    rest = rest[file.write(rest) :]
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                time.sleep(FULL_DISK_PAUSE)

    def read(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes, from one segment."""
        start = max((start for start in self._starts() if start <= offset), default=None)
        if start is None:
            return b""
        with self._segment(start).open("rb") as file:
            file.seek(offset - start)
            return file.read(size)

    def discard_before(self, offset: int) -> None:
        for start in [start for start in self._starts() if start <= offset][:-1]:
            self._segment(start).unlink()

    def size(self) -> int:
        return sum(self._last_segment())

    def backlog(self) -> int:
        return self.size() - min(self._starts(), default=0)

    def _segment_to_write(self) -> Path:
        start, size = self._last_segment()
        return self._segment(start + size if size >= SEGMENT_BYTES else start)

    def _last_segment(self) -> tuple[int, int]:
        starts = self._starts()
        return (starts[-1], self._segment(starts[-1]).stat().st_size) if starts else (0, 0)

    def _starts(self) -> list[int]:
        # NFS, and tools that copy a spool, leave files of their own.
        names = os.listdir(self.path)  # noqa: PTH208 - asked many times a second, and a `Path` for each costs more.
        return sorted(int(name) for name in names if name.isdecimal())

    def _segment(self, start: int) -> Path:
        return self.path / str(start)
