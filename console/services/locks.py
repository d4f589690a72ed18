"""Locks that the system releases when their holder ends, however it ends."""

import fcntl
import os
from pathlib import Path
from typing import IO

_KEPT = "HELDOUT_KEPT_LOCK"


def try_lock(path: Path) -> IO[str] | None:
    """The open file, which holds the lock until it is closed, or None if another process has it."""
    file = path.open("a+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def keep_through_exec(lock: IO[str]) -> None:
    """Closing `lock` no longer releases it. The program that this process becomes has it from `kept_lock`."""
    copy = os.dup(lock.fileno())
    os.set_inheritable(copy, True)
    os.environ[_KEPT] = str(copy)


def kept_lock() -> IO[str] | None:
    if not (number := os.environ.pop(_KEPT, None)):
        return None
    os.set_inheritable(int(number), False)
    return os.fdopen(int(number), "a+")
