"""`heldout up` starts again as the same process, so that whatever watches it, systemd or a container, sees no exit."""

import json
import os
import secrets
import signal
import sys
import time
from typing import Any, NoReturn

import psutil

from console.services.errors import ServiceError
from console.services.folder import DataFolder
from console.services.leftovers import CLOCK_SLACK_SECONDS

# Present while an `up` is ready and will heed the signal, which would kill any other process.
RECORD = "up.json"
SIGNAL = signal.SIGUSR1
TICK_SECONDS = 0.1


class RestartRequests:
    """Only the holder of the folder's lock may enter it."""

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder
        self.received = False
        # Before any part starts: after `start_again` the signal is ignored, and jobs would inherit that.
        signal.signal(SIGNAL, self._receive)

    def __enter__(self) -> "RestartRequests":
        record = {"pid": os.getpid(), "created": psutil.Process().create_time(), "start": secrets.token_hex(8)}
        self.folder.write(RECORD, json.dumps(record))
        return self

    def __exit__(self, *_: object) -> None:
        (self.folder.path / RECORD).unlink(missing_ok=True)

    def _receive(self, *_: object) -> None:
        self.received = True


def start_again(*more_arguments: str) -> NoReturn:
    # A handler would not outlast the exec, and a second request would then kill the process.
    signal.signal(SIGNAL, signal.SIG_IGN)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], *more_arguments])


def restart(folder: DataFolder) -> None:
    """Returns once the console is ready again."""
    before = _record(folder)
    if not (before and _is_alive(before)):
        raise ServiceError(f"No `heldout up` is ready on {folder.path}; start one, or name its folder with --data-dir.")
    os.kill(before["pid"], SIGNAL)
    while _record(folder) in (before, None):
        if not _is_alive(before):
            raise ServiceError(
                "The console did not start again; `heldout up` printed why. The next one takes over its jobs."
            )
        time.sleep(TICK_SECONDS)


def _record(folder: DataFolder) -> dict[str, Any] | None:
    return json.loads(folder.read(RECORD) or "null")


def _is_alive(record: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(record["pid"])
        is_same = abs(process.create_time() - record["created"]) < CLOCK_SLACK_SECONDS
        return bool(is_same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
