"""A job's log and events on disk, on their way to the console."""

from __future__ import annotations

import errno
import os
import threading
import time
from pathlib import Path

MEBIBYTE = 1024 * 1024
SEGMENT_BYTES = 16 * MEBIBYTE
TAIL_BYTES = MEBIBYTE
FULL_DISK_PAUSE = 0.2


class Spool:
    """An append-only stream, kept in segments so that what has been delivered can be deleted.

    One process appends, and another reads. A segment is named after its offset, and no append spans two.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._appending = threading.Lock()

    def append(self, data: bytes) -> None:
        """Waits while the disk is full: the job then blocks on its pipe, and nothing is dropped."""
        with self._appending:
            self._append(memoryview(data))

    def append_lines(self, lines: list[bytes]) -> None:
        self.append(b"".join(line + b"\n" for line in lines))

    def _append(self, rest: memoryview) -> None:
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


class Log:
    """Writes a run's log to a spool. Past the limit only its end is kept, and the cut is marked."""

    def __init__(self, spool: Spool, limit_mb: int) -> None:
        self._spool = spool
        self._limit_mb = limit_mb
        size = spool.size()
        self._room = limit_mb * MEBIBYTE - size
        self._mid_line = size > 0 and spool.read(size - 1, 1) != b"\n"
        self._tail = bytearray()
        self._overflow = 0
        self._lock = threading.Lock()

    def write(self, text: bytes) -> None:
        with self._lock:
            room = max(self._room, 0)
            self._append(text[:room])
            self._room -= len(text)
            if len(text) > room:
                self._keep_end(text[room:])

    def note(self, sentence: str) -> None:
        """A line of the console's own. It is written whatever the limit."""
        with self._lock:
            self._note(sentence)

    def close(self) -> None:
        with self._lock:
            if cut := self._overflow - len(self._tail):
                self._note(f"{cut:,} bytes of the log were cut here. Its end follows.")
            self._append(bytes(self._tail))
            self._tail.clear()
            self._overflow = 0

    def _keep_end(self, text: bytes) -> None:
        if not self._overflow:
            self._note(
                f"The log reached its limit of {self._limit_mb} MiB and is cut from here. "
                "Events are still read, and the log's last 1 MiB is added when the run ends."
            )
        self._overflow += len(text)
        self._tail += text
        del self._tail[:-TAIL_BYTES]

    def _note(self, sentence: str) -> None:
        self._append(b"\n" * self._mid_line + f"[heldout] {sentence}\n".encode(errors="replace"))

    def _append(self, text: bytes) -> None:
        if text:
            self._spool.append(text)
            self._mid_line = not text.endswith(b"\n")
