"""Reads what a job wrote. The job may be changing it meanwhile, so no link is ever followed."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

MAX_DEPTH = 100
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

SHORTEST_PAUSE = 0.5
LONGEST_PAUSE = 30
# Until the longest pause is reached, scanning a job's files takes at most 1% of one core.
PAUSE_PER_SECOND_OF_WORK = 100
# Work that Docker or a network disk does for us shows only as waiting.
PAUSE_PER_SECOND_OF_WAITING = 10


class ScanTimer:
    """Times one scan of a job's files, to say how long to pause before the next."""

    def __init__(self) -> None:
        self._worked, self._waited = time.thread_time(), time.monotonic()

    def pause(self) -> float:
        for_work = PAUSE_PER_SECOND_OF_WORK * (time.thread_time() - self._worked)
        for_waiting = PAUSE_PER_SECOND_OF_WAITING * (time.monotonic() - self._waited)
        return min(max(SHORTEST_PAUSE, for_work, for_waiting), LONGEST_PAUSE)


def open_inside(root: Path, relative: str) -> BinaryIO | None:
    """The regular file at that path, unless it is missing or any part of the path is a link."""
    *folders, name = relative.split("/")
    opened = []
    try:
        opened.append(os.open(root, _FOLDER))
        for folder in folders:
            opened.append(os.open(folder, _FOLDER, dir_fd=opened[-1]))
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        opened.append(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=opened[-1]))
        return os.fdopen(opened.pop(), "rb") if stat.S_ISREG(os.fstat(opened[-1]).st_mode) else None
    except OSError:
        return None
    finally:
        for descriptor in opened:
            os.close(descriptor)


def walk(root: Path, enter: Callable[[str], bool] = lambda _: True) -> Iterator[tuple[str, os.stat_result]]:
    """Everything under `root`, with its relative path. `enter` chooses the folders to scan into."""
    return _walk(str(root), None, "", enter)


def _walk(
    name: str, parent: int | None, prefix: str, enter: Callable[[str], bool]
) -> Iterator[tuple[str, os.stat_result]]:
    try:
        folder = os.open(name, _FOLDER, dir_fd=parent)
    except OSError:
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    path, status = prefix + entry.name, entry.stat(follow_symlinks=False)
                    yield path, status
                    if stat.S_ISDIR(status.st_mode) and prefix.count("/") < MAX_DEPTH and enter(path):
                        yield from _walk(entry.name, folder, f"{path}/", enter)
    finally:
        os.close(folder)


def stamp_of(status: os.stat_result) -> list[int]:
    """Changes when the file is written or replaced."""
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def disk_usage(root: Path) -> int:
    """A sparse file counts in full, because storing it as an output would fill it in."""
    return sum(max(status.st_size, status.st_blocks * 512) // max(_names(status), 1) for _, status in walk(root))


def _names(status: os.stat_result) -> int:
    return status.st_nlink if stat.S_ISREG(status.st_mode) else 1
