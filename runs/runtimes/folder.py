"""A run's folder on the worker. It outlives every process, and goes once all that it holds has been delivered."""

import fcntl
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from heldout.capture.spool import Spool
from runs.runtimes.messages import Assignment, Ending

RESERVE_BYTES = 4 * 1024 * 1024

UNDELIVERED = "undelivered"


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        # A sandbox can write to these four only.
        self.work = root / "work"
        self.home = root / "home"
        self.temporary = root / "tmp"
        self.report = root / "report"
        self.programs = self.home / ".python" / "bin"
        self.events_file = self.report / "events.jsonl"
        self.failure_file = self.report / "failure.txt"
        # It can read these.
        self.inputs = root / "inputs"
        self.resume = root / "resume"
        self.client = root / "client"
        self.job_file = root / "spec.json"
        # It sees none of the rest.
        self.archive = root / "code"
        # Tells the code from what the job has made.
        self.code_listing = root / "code.json"
        self.log = Spool(root / "log")
        self.events = Spool(root / "events")
        self.events_file_offset = root / "events-offset"
        self.provenance = root / "provenance.json"
        # Holds the `StopReason`, from the moment that SIGTERM is sent for one.
        self.stopping = root / "stopping"
        # Appears as the keeper sends SIGKILL. A process that holds much memory can take seconds to go.
        self.killing = root / "killing"
        # Deleted when the job ends, so that its ending can be written on a disk that it filled.
        self.reserve = root / "reserve"
        self._assignment = root / "assignment.json"
        self._ending = root / "ending.json"
        self._last_alive = root / "last-alive"
        self._shutdown = root / "shutdown"

    @property
    def writable(self) -> tuple[Path, ...]:
        return (self.work, self.home, self.temporary, self.report)

    def create(self, assignment: Assignment) -> int:
        """Returns the supervisor's lock. The folder appears locked, so that no host loop takes it for an orphan."""
        draft = RunFolder(self.root.with_name(f".{self.root.name}"))
        draft.remove()
        try:
            draft.root.mkdir(mode=0o700, parents=True)
            for path in (*draft.writable, draft.inputs, draft.client, draft.log.path, draft.events.path):
                path.mkdir()
            draft.events_file.touch()
            draft.reserve.write_bytes(bytes(RESERVE_BYTES))
            write_whole(draft._assignment, assignment.model_dump_json())
        except OSError:
            draft.remove()
            raise
        lock = os.open(draft.root, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft.root.rename(self.root)
        return lock

    def lock_as_supervisor(self) -> int | None:
        return try_lock(self.root)

    def lock_as_keeper(self) -> int | None:
        return try_lock(self.log.path)

    def has_keeper(self) -> bool:
        return is_locked(self.log.path)

    def announce_shutdown(self) -> int | None:
        """The job has its grace period for as long as the returned lock is held, so a second Ctrl-C kills it."""
        draft = self._shutdown.with_suffix(".new")
        draft.touch()
        lock = try_lock(draft)
        draft.replace(self._shutdown)
        return lock

    def forget_shutdown(self) -> None:
        self._shutdown.unlink(missing_ok=True)

    def is_shutting_down(self) -> bool:
        return self._shutdown.exists()

    def is_hurried(self) -> bool:
        return self.is_shutting_down() and not is_locked(self._shutdown)

    def assignment(self) -> Assignment:
        return Assignment.model_validate_json(self._assignment.read_bytes())

    def mark_alive(self, seconds: float) -> None:
        """The bill ends here if the job vanishes with all that watched it, as in a power cut."""
        with suppress(OSError):
            draft = self._last_alive.with_suffix(".new")
            draft.write_text(str(seconds))
            draft.replace(self._last_alive)

    def last_alive(self) -> float:
        try:
            return float(self._last_alive.read_text())
        except (OSError, ValueError):
            return 0

    def ending(self) -> Ending | None:
        try:
            return Ending.model_validate_json(self._ending.read_bytes())
        except FileNotFoundError:
            return None

    def end(self, ending: Ending) -> None:
        self.reserve.unlink(missing_ok=True)
        write_whole(self._ending, ending.model_dump_json())

    def set_aside(self) -> Path:
        """For files that the console no longer takes. They stay until they or their run are deleted."""
        shelf = self.root.parents[2] / UNDELIVERED
        shelf.mkdir(mode=0o700, exist_ok=True)
        return self.root.rename(shelf / self.root.name)

    def regain_access(self) -> None:
        """Once the job is gone. It may have left folders that the worker can neither list nor empty."""
        for parent, names, _ in os.walk(self.root):
            for path in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(stat.S_IRWXU)

    def remove(self) -> None:
        # Hidden first, so that half a folder is never taken for a run.
        hidden = self.root.with_name(f".{self.root.name.lstrip('.')}")
        with suppress(FileNotFoundError):
            self.root.rename(hidden)
        RunFolder(hidden).regain_access()
        shutil.rmtree(hidden, ignore_errors=True)


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until its last copy closes, which a killed process also does."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(path: Path) -> bool:
    if (lock := try_lock(path)) is not None:
        os.close(lock)
    return lock is None and path.exists()


def write_whole(path: Path, text: str) -> None:
    """A reader finds the old text or the new, never a part, even after a power cut."""
    draft = path.with_suffix(".new")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
