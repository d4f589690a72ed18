"""Moves what a job prints, and what it appends to its events file, into the run's spools, with secrets masked."""

import fcntl
import os
import selectors
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from heldout.capture.lines import FileSplitter, StreamSplitter
from heldout.capture.log import Log
from heldout.capture.monitor import Monitor
from heldout.capture.system import Processes, SystemMeter
from heldout.capture.tensorboard import EventFiles, find_event_files
from heldout.protocol import REMEMBERED_BYTES, REWRITTEN
from runs.runtimes.files import open_inside
from runs.runtimes.folder import Assignment, RunFolder
from runs.runtimes.masking import Masker
from runs.runtimes.processes import RUN_VARIABLE

CHUNK_BYTES = 1024 * 1024
# The longest that a line waits in the events file.
POLL_SECONDS = 0.2
# After a small read, lines gather in the pipe for this long, which is far cheaper than waking for each.
GATHER_SECONDS = 0.02
SMALL_READ_BYTES = 16 * 1024
# With this much waiting for the database, the job is made to wait too.
MAX_BACKLOG_BYTES = 4 * 1024**3


class Capture:
    """The job writes to `stdout` and `stderr`. Call `close` once its last process is gone."""

    def __init__(self, folder: RunFolder, log: Log, masker: Masker, spooled: Callable[[], None] = lambda: None) -> None:
        self._folder = folder
        self._spooled = spooled
        self._pipes = selectors.DefaultSelector()
        self.stdout, self.stderr = (self._open_pipe(_Stream(folder, log, masker)) for _ in range(2))
        self._file = EventsFile(folder, masker)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return not self._thread.is_alive() and not self._closing.is_set()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _open_pipe(self, stream: "_Stream") -> int:
        reading, writing = os.pipe()
        with suppress(AttributeError, OSError):
            fcntl.fcntl(reading, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
        self._pipes.register(reading, selectors.EVENT_READ, stream)
        return writing

    def _run(self) -> None:
        busy = False
        while not self._closing.is_set():
            size, has_grown = self._read_pipes(0 if busy else POLL_SECONDS), self._file.read()
            # One round late, so that lines which were printed together are delivered together.
            if busy:
                self._spooled()
            if busy := bool(size or has_grown):
                self._hold_back(size)
        while self._read_pipes(0):
            pass
        for key in self._pipes.get_map().values():
            key.data.close()
        self._file.drain()

    def _hold_back(self, size: int) -> None:
        if size < SMALL_READ_BYTES:
            time.sleep(GATHER_SECONDS)
        while self._folder.events.backlog() > MAX_BACKLOG_BYTES and not self._closing.is_set():
            time.sleep(POLL_SECONDS)

    def _read_pipes(self, timeout: float) -> int:
        size = 0
        for key, _ in self._pipes.select(timeout):
            key.data.feed(chunk := os.read(key.fd, CHUNK_BYTES))
            size += len(chunk)
        return size


class EventsFile:
    """Follows `$HELDOUT_EVENTS`. Its place is kept on disk, so that another process can finish the reading."""

    def __init__(self, folder: RunFolder, masker: Masker) -> None:
        self._folder = folder
        self._events = _EventBatch(folder, masker)
        self._splitter = FileSplitter(self._events.add)
        # The file's inode, how far it was read and when it was written; and the end of what was read.
        self._seen: tuple[int, int, int] | None = None
        self._tail = b""
        self._offset = 0
        with suppress(OSError, ValueError):
            self._offset = int(folder.events_file_offset.read_text())

    def read(self) -> bool:
        """Whether there was anything new."""
        if self._is_unchanged():
            return False
        file = open_inside(self._folder.report, self._folder.events_file.name)
        if file is None:
            return False
        with file:
            status = os.fstat(file.fileno())
            tail = os.pread(file.fileno(), len(self._tail), self._offset - len(self._tail))
            if status.st_size < self._offset or tail != self._tail:
                self._splitter.close()
                self._events.add(REWRITTEN)
                self._offset, self._tail = 0, b""
            chunk = os.pread(file.fileno(), min(status.st_size - self._offset, CHUNK_BYTES), self._offset)
        self._splitter.feed(chunk)
        self._events.flush()
        if b"\n" in chunk:
            self._remember(self._offset + chunk.rindex(b"\n") + 1)
        self._offset += len(chunk)
        self._tail = (self._tail + chunk)[-REMEMBERED_BYTES:]
        self._seen = (status.st_ino, self._offset, status.st_mtime_ns)
        return bool(chunk)

    def drain(self) -> None:
        while self.read():
            pass
        self._splitter.close()
        self._events.flush()
        self._remember(self._offset)

    def _is_unchanged(self) -> bool:
        try:
            status = os.lstat(self._folder.events_file)
        except OSError:
            return False
        return (status.st_ino, status.st_size, status.st_mtime_ns) == self._seen

    def _remember(self, offset: int) -> None:
        # Losing the place costs only repeats, which count as duplicates.
        with suppress(OSError):
            # In place, because ext4 sends a file to the disk each time that it is emptied and written again.
            file = os.open(self._folder.events_file_offset, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(file, b"%020d" % offset)
            finally:
                os.close(file)


def start_monitor(monitor: Monitor, assignment: Assignment, folder: RunFolder, masker: Masker) -> None:
    """Call just before the job starts. TensorBoard's files that are there by then came with its code."""
    processes = Processes(RUN_VARIABLE, str(assignment.run_id))
    meter = partial(SystemMeter, processes, folder.work, assignment.gpu_ids)
    monitor.measure(meter, folder.events.append_lines, f"node{assignment.node}/" if assignment.node else "")
    # Node 0 reads the folder that all nodes share.
    roots = (*(() if assignment.node else (folder.work,)), folder.home, folder.temporary)
    find = partial(find_event_files, roots, follow_links=False)
    earlier = set(find())
    monitor.read(tensorboard_files(folder, masker), lambda: set(find()) - earlier, None)


def tensorboard_files(folder: RunFolder, masker: Masker) -> EventFiles:
    def open_file(path: Path) -> BinaryIO | None:
        return open_inside(folder.root, path.relative_to(folder.root).as_posix())

    return EventFiles(
        folder.tensorboard_places, lambda lines: folder.events.append_lines(masker.events(lines)), open_file
    )


class _Stream:
    def __init__(self, folder: RunFolder, log: Log, masker: Masker) -> None:
        self._log = log
        self._masker = masker
        self._text = bytearray()
        self._events = _EventBatch(folder, masker)
        self._splitter = StreamSplitter(self._text.extend, self._events.add)

    def feed(self, chunk: bytes) -> None:
        self._splitter.feed(chunk)
        self._events.flush()
        ready, self._text[:] = self._masker.split(bytes(self._text))
        self._log.write(ready)

    def close(self) -> None:
        self._splitter.close()
        self._events.flush()
        self._log.write(self._masker.text(bytes(self._text)))


class _EventBatch:
    def __init__(self, folder: RunFolder, masker: Masker) -> None:
        self._spool = folder.events
        self._masker = masker
        self._lines: list[bytes] = []

    def add(self, line: bytes) -> None:
        self._lines.append(self._masker.event(line) + b"\n")

    def flush(self) -> None:
        if self._lines:
            self._spool.append(b"".join(self._lines))
            self._lines.clear()
