"""Keeps a run's stored outputs in step with the files that its job writes."""

import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from posixpath import dirname
from typing import BinaryIO, NamedTuple, Protocol

from heldout.capture.log import MEBIBYTE
from heldout.files import OpenFiles, matches, part_matches
from runs.protocol.fields import inner_path
from runs.runtimes.files import ScanTimer, open_inside, stamp_of, walk
from runs.runtimes.folder import Assignment, RunFolder
from runs.runtimes.masking import Masker
from runs.runtimes.processes import RUN_VARIABLE
from workers.made_files import written_at

MAX_OUTPUTS = 10_000
NAMED_IN_A_NOTE = 5
# However often a large file is rewritten, storing it again takes at most a fiftieth of one core.
PAUSE_PER_SECOND_OF_STORING = 50
RETRY_SECONDS = 60
NOT_A_FILE = "links and special files are never followed"
NOT_DECLARED = "no declared output matches it"
NO_ROOM = "the console's storage had no room"


class Version(NamedTuple):
    stamp: list[int]
    writing: bool


class OpenElsewhere(NamedTuple):
    """The inodes that a job has open for writing on its nodes, as `OpenFiles.inodes` gives them."""

    now: Collection[int] = ()
    lately: Collection[int] = ()


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class FileFacts(NamedTuple):
    """As `runs.actions.outputs.Origin`, which a cluster's node cannot import."""

    size: int
    written_at: datetime
    writing: bool
    location: Path | None
    secrets: Collection[str]


class OutputStore(Protocol):
    def paths(self) -> list[str]: ...

    def store(self, path: str, source: Readable, facts: FileFacts) -> bool:
        """False if there is no room."""

    def remove(self, path: str) -> None: ...


class _Changed(Exception):
    """The job wrote to the file while it was being read."""


class _UnchangedFile:
    def __init__(self, file: BinaryIO, version: Version) -> None:
        self._file = file
        self._version = version

    def read(self, size: int, /) -> bytes:
        block = self._file.read(size)
        if stamp_of(os.fstat(self._file.fileno())) != self._version.stamp:
            raise _Changed
        return block


class Outputs:
    def __init__(
        self,
        assignment: Assignment,
        folder: RunFolder,
        store: OutputStore,
        elsewhere: Callable[[], OpenElsewhere] = OpenElsewhere,
    ) -> None:
        self._elsewhere = elsewhere
        self._storage = store
        self._patterns = assignment.spec.outputs
        self._disk_mb = assignment.disk_mb
        self._work = folder.work
        self._open = OpenFiles(RUN_VARIABLE, str(assignment.run_id))
        self._may_be_open = False
        self._seen: dict[str, Version] = {}
        self._stored: dict[str, Version | None] = {}
        self._refused_until: dict[str, float] = {}
        # By folder, so that the stored files of a checkpoint are of one save.
        self._throttled_until: dict[str, float] = {}
        self._left_out: dict[str, list[str]] = defaultdict(list)
        self._next_scan = 0.0
        self.set_secrets(())

    def set_secrets(self, secrets: Collection[str]) -> None:
        self._secrets, self._masker = secrets, Masker(secrets)

    def follow(self) -> None:
        """Store each file that has stayed the same since the last scan."""
        now = time.monotonic()
        if now < self._next_scan:
            return
        scan = ScanTimer()
        files = self._scan()
        pause = scan.pause()
        before, self._seen = self._seen, self._versions(files)
        throttled = {folder for folder, until in self._throttled_until.items() if now < until}
        for path, version in self._seen.items():
            # A save that has stalled must not take the place of one that was finished.
            is_stalled = version.writing and (stored := self._stored.get(path)) and not stored.writing
            is_due = dirname(path) not in throttled and now >= self._refused_until.get(path, 0)
            if before.get(path) == version and is_due and not is_stalled:
                self._store(path, version, files[path], ended=False)
        # One scan later, so that a new checkpoint is stored before the one that it replaces is removed.
        self._remove(self._stored.keys() - self._seen.keys() - before.keys())
        self._next_scan = time.monotonic() + pause

    def collect(self, *, succeeded: bool) -> None:
        """For when the job has ended."""
        self._stored = {path: self._stored.get(path) for path in self._storage.paths()}
        files = self._scan()
        lately = self._elsewhere().lately
        for path, status in files.items():
            was_open = self._open.was_open(status) or status.st_ino in lately
            version = Version(stamp_of(status), was_open and not succeeded)
            self._store(path, version, status, ended=True)
        self._remove(self._stored.keys() - files.keys())

    def notes(self) -> list[str]:
        """A sentence for each kind of declared file that was left out."""
        return [_note(cause, list(map(self._masker.sentence, paths))) for cause, paths in self._left_out.items()]

    def left_out(self) -> dict[Path, str]:
        causes = self._left_out.items()
        return {self._work / path: cause for cause, paths in causes for path in paths if cause != NOT_A_FILE}

    def stored(self) -> set[Path]:
        return {self._work / path for path in self._stored}

    def _versions(self, files: dict[str, os.stat_result]) -> dict[str, Version]:
        if self._may_be_open or any((stamp_of(each), False) != self._seen.get(path) for path, each in files.items()):
            self._open.refresh()
            self._may_be_open = any(map(self._open.was_open, files.values()))
        now = self._elsewhere().now
        return {
            path: Version(stamp_of(status), self._open.is_open(status) or status.st_ino in now)
            for path, status in files.items()
        }

    def _scan(self) -> dict[str, os.stat_result]:
        self._left_out.clear()
        found = walk(self._work, self._may_hold_outputs) if self._patterns else ()
        declared = [
            (path, status)
            for path, status in found
            if not stat.S_ISDIR(status.st_mode) and any(matches(pattern, path) for pattern in self._patterns)
        ]
        files: dict[str, os.stat_result] = {}
        room = self._disk_mb * MEBIBYTE
        # If there are too many, the weights are not the ones to go without.
        if len(declared) > MAX_OUTPUTS:
            declared.sort(key=lambda each: (-each[1].st_size, each[0]))
        for path, status in declared:
            if cause := self._reason_to_skip(path, status, len(files), room):
                self._left_out[cause].append(path)
            else:
                files[path] = status
                room -= status.st_size
        return files

    def _reason_to_skip(self, path: str, status: os.stat_result, count: int, room: int) -> str | None:
        if not stat.S_ISREG(status.st_mode):
            return NOT_A_FILE
        if count >= MAX_OUTPUTS:
            return f"a run keeps at most {MAX_OUTPUTS:,} outputs"
        if status.st_size > room:
            return f"outputs must fit in the disk quota of {self._disk_mb} MiB"
        try:
            inner_path(path)
        except ValueError as error:
            return f"a path {error}"
        return "the name holds a secret" if self._masker.found_in(path.encode()) else None

    def _may_hold_outputs(self, folder: str) -> bool:
        return any(_may_lead_through(pattern, folder) for pattern in self._patterns)

    def _store(self, path: str, version: Version, status: os.stat_result, *, ended: bool) -> None:
        if self._stored.get(path) == version:
            return
        if (file := open_inside(self._work, path)) is None:
            self._left_out["the worker could not read the file"].append(path)
            return
        location, began = self._work / path if ended else None, time.thread_time()
        facts = FileFacts(status.st_size, written_at(status), version.writing, location, self._secrets)
        with file, suppress(_Changed):
            if self._storage.store(path, _UnchangedFile(file, version), facts):
                self._stored[path] = version
            else:
                self._left_out[NO_ROOM].append(path)
                self._refused_until[path] = time.monotonic() + RETRY_SECONDS
        until = time.monotonic() + PAUSE_PER_SECOND_OF_STORING * (time.thread_time() - began)
        self._throttled_until[dirname(path)] = max(until, self._throttled_until.get(dirname(path), 0))

    def _remove(self, paths: set[str]) -> None:
        # A file that has outgrown the quota keeps its last stored version, and so do all if the folder has gone.
        kept = {path for left_out in self._left_out.values() for path in left_out}
        for path in paths - kept if self._work.is_dir() else ():
            self._storage.remove(path)
            del self._stored[path]


def _may_lead_through(pattern: str, folder: str) -> bool:
    for piece, part in zip(pattern.split("/"), folder.split("/"), strict=False):
        if piece == "**":
            break
        if not part_matches(piece, part):
            return False
    return True


def _note(cause: str, paths: list[str]) -> str:
    more = f" and {len(paths) - NAMED_IN_A_NOTE:,} more" if len(paths) > NAMED_IN_A_NOTE else ""
    return f"Not stored, because {cause}: {', '.join(map(repr, sorted(paths)[:NAMED_IN_A_NOTE]))}{more}."
