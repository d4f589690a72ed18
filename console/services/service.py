"""One long-lived child process."""

import contextlib
import os
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from console.services.folder import DataFolder, ServiceError

LARGEST_LOG = 20 * 2**20


class Service(ABC):
    name: str
    title: str
    stop_signal = signal.SIGTERM
    stop_seconds = 15.0

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder

    @abstractmethod
    def start(self) -> subprocess.Popen[bytes]: ...

    @abstractmethod
    def is_ready(self) -> bool: ...

    def spawn(self, command: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
        log = self.folder.log(self.name)
        if log.exists() and log.stat().st_size > LARGEST_LOG:
            log.replace(log.with_suffix(".old.log"))
        with log.open("ab") as output:
            # Its own session keeps a terminal's Ctrl-C from it, so that the parts stop in order.
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
            )

    def failure(self, what: str) -> ServiceError:
        log = self.folder.log(self.name)
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 2000))
            lines = file.read().decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if "FATAL" in line or "error:" in line.lower()] or lines
        return ServiceError(f"{self.title} {what}{f' ({errors[-1].strip()})' if errors else ''}; see {log}.")


def kill_group(leader: int) -> None:
    # macOS answers PermissionError for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
