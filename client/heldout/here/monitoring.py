"""Chooses the GPUs and TensorBoard files that are a job's own, on a machine and in a folder that others may share."""

from __future__ import annotations

import os
import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from heldout.capture.log import Log
from heldout.capture.monitor import Monitor
from heldout.capture.system import Processes, SystemMeter
from heldout.capture.tensorboard import PREFIX, EventFiles, find_event_files
from heldout.files import written_by
from heldout.here.folder import SpoolFolder

# Names a folder in which every new file is the job's.
OWN_FOLDER = "HELDOUT_TENSORBOARD"
# Where verl and Transformers are told to write.
FOLDER_VARIABLES = ("TENSORBOARD_DIR", "TENSORBOARD_LOGGING_DIR")
NOT_OURS = (
    f"New TensorBoard files seemed to be another job's, and were not read. If they are this one's, set {OWN_FOLDER}."
)
_NAME = re.compile(re.escape(PREFIX) + r"([0-9]+)\.(.*)")


def event_files(folder: SpoolFolder) -> EventFiles:
    return EventFiles(
        folder.path / "tensorboard.json",
        folder.printed.append_lines,
        lambda path: path.open("rb") if path.is_file() else None,
    )


@contextmanager
def monitoring(folder: SpoolFolder, environment: Mapping[str, str], mark: str, log: Log) -> Iterator[None]:
    """`mark` is the variable that the job's processes have."""
    monitor, place, work = Monitor(), folder.placement, Path(folder.job["work"])
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    gpus = None if visible is None else visible.replace(",", " ").split()
    processes = partial(Processes, mark, environment[mark])
    prefix = f"rank{place.rank}/" if place.ranks > 1 else ""
    monitor.measure(partial(SystemMeter, processes(), work, gpus), folder.printed.append_lines, prefix)
    files, finder = event_files(folder), _Finder(work, environment, processes())
    monitor.read(files, finder.find, finder.processes.refresh)
    try:
        yield
    finally:
        notes = monitor.close()
    with suppress(OSError):
        for sentence in notes + [NOT_OURS] * (finder.has_refused and not len(files) and place.rank == 0):
            log.note(sentence)


class _Finder:
    def __init__(self, work: Path, environment: Mapping[str, str], processes: Processes) -> None:
        self.processes = processes
        self.has_refused = False
        self._is_own = bool(environment.get(OWN_FOLDER))
        named = [environment[name] for name in FOLDER_VARIABLES if environment.get(name)]
        self._roots = [work / each for each in ([environment[OWN_FOLDER]] if self._is_own else [*named, "."])]
        self._began = time.time()
        self._judged: set[str] = set()

    def find(self) -> Iterator[Path]:
        for path in find_event_files(self._roots, follow_links=True):
            with suppress(OSError):
                if (real := os.path.realpath(path)) not in self._judged:
                    self._judged.add(real)
                    if self._is_ours(path, path.stat()):
                        yield path

    def _is_ours(self, path: Path, status: os.stat_result) -> bool:
        """A writer names its file after the time, its host and, except for tensorboardX, its process."""
        named = _NAME.match(path.name)
        if not named or int(named[1]) < int(self._began) or status.st_mtime < self._began:
            return False
        is_ours = self._is_own or self._is_written_by_job(named[2], status)
        self.has_refused |= not is_ours
        return is_ours

    def _is_written_by_job(self, writer: str, status: os.stat_result) -> bool:
        if not (named := re.match(re.escape(socket.gethostname()) + r"(?:\.([0-9]+)\.[0-9]|\.|$)", writer)):
            return False
        self.processes.refresh()
        # A process that came and went between two looks is taken for the job's.
        if named[1]:
            return self.processes.seen.get(int(named[1]), True)
        others = (pid for pid, is_ours in self.processes.living.items() if not is_ours)
        return not any((status.st_dev, status.st_ino) in written_by(pid) for pid in others)
