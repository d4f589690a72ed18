"""Reports what a job does not report itself: its use of the machine, and what it writes for TensorBoard."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from heldout.capture.system import SystemMeter
from heldout.capture.tensorboard import EventFiles
from heldout.protocol import SYSTEM_PREFIX, SYSTEM_SOURCE

SAMPLE_SECONDS = 2
# Reports come further apart as a job goes on, so that a long one does not drown in them.
REPORT_SHARE, LONGEST_REPORT_SECONDS = 1 / 30, 60
READ_SECONDS = 1
# Until the longest pause is reached, searching for files takes at most 2% of the time.
PAUSE_PER_SEARCH, LONGEST_SEARCH_PAUSE = 50, 60


class Monitor:
    """Each has a thread, since a driver or a network disk can hang, and nothing here may hold up the job."""

    def __init__(self) -> None:
        self._closing = threading.Event()
        self._emitting = threading.Lock()
        self._reader: threading.Thread | None = None
        self._notes: list[str] = []

    def measure(self, meter: Callable[[], SystemMeter], emit: Callable[[list[bytes]], None], prefix: str = "") -> None:
        threading.Thread(target=self._measure, args=(meter, emit, SYSTEM_PREFIX + prefix), daemon=True).start()

    def read(self, files: EventFiles, find: Callable[[], Iterable[Path]], watch: Callable[[], None] | None) -> None:
        """`find` gives the job's files. `watch` is called every second, even when searches are further apart."""
        reader = threading.Thread(target=self._read, args=(files, find, watch), daemon=True)
        reader.start()
        self._reader = reader

    def close(self) -> list[str]:
        """Call once the job is gone. Returns sentences for its log."""
        with self._emitting:
            self._closing.set()
        if self._reader:
            self._reader.join()
        return self._notes

    def _measure(self, open_meter: Callable[[], SystemMeter], emit: Callable[[list[bytes]], None], prefix: str) -> None:
        meter, began, due = open_meter(), time.monotonic(), 0.0
        while not self._closing.wait(SAMPLE_SECONDS):
            meter.sample()
            if (elapsed := time.monotonic() - began) >= due and (values := meter.report()):
                due = elapsed + min(max(elapsed * REPORT_SHARE, 1.5 * SAMPLE_SECONDS), LONGEST_REPORT_SECONDS)
                named = {prefix + name: value for name, value in values.items()}
                event = {"kind": "metric", "source": SYSTEM_SOURCE, "wall_time": time.time(), "values": named}
                with self._emitting, suppress(OSError):
                    if not self._closing.is_set():
                        emit([json.dumps(event).encode()])

    def _read(self, files: EventFiles, find: Callable[[], Iterable[Path]], watch: Callable[[], None] | None) -> None:
        due, is_last = 0.0, False
        while not is_last:
            is_last = self._closing.wait(READ_SECONDS)
            if watch:
                watch()
            if (began := time.monotonic()) >= due or is_last:
                for path in sorted(find()):
                    files.add(path)
                due = began + min(PAUSE_PER_SEARCH * (time.monotonic() - began), LONGEST_SEARCH_PAUSE)
            files.read()
        self._notes = files.finish()
