"""A run's folder on the worker, and the messages between its worker, supervisor and keeper.

The folder outlives every process, and is removed once all that it holds has been delivered.
"""

import fcntl
import os
import select
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from pydantic import BaseModel

from heldout.capture.log import Spool
from runs.protocol.spec import RunSpec
from runs.protocol.vocabulary import StopReason

# The first lease also covers the start of the supervisor, which cannot renew it until it has loaded.
START_SECONDS = 30

RESERVE_BYTES = 4 * 1024 * 1024
UNDELIVERED = "undelivered"

_PIPE_BYTES = 65536


class JobError(Exception):
    """The job cannot go on. The message is a sentence that becomes the run's reason."""


class Deadline(BaseModel):
    """When SIGKILL is due, in seconds from the claim. SIGTERM is due the run's grace period earlier."""

    seconds: float
    reason: StopReason


class Assignment(BaseModel):
    """All that is needed to execute a claimed run, so that a job can start and end with the database away."""

    run_id: UUID
    spec: RunSpec
    # The host's monotonic clock, which its processes share and nobody can set, just before the claim.
    claimed_at: float
    worker: str
    deadline: Deadline | None
    gpu_ids: list[str]
    threads: int
    # Input name to the operator's folder.
    folders: dict[str, Path]
    cache: Path
    # The console's data folder, which a sandbox must not see even where it lies among the system's folders.
    private: Path
    # The job uses the worker's own Hugging Face cache instead of its team's.
    shares_models: bool
    log_limit_mb: int
    disk_mb: int
    docker_network: str
    # Hosts that a sandbox may reach although their addresses are private.
    open_hosts: list[str]
    # The database and the broker, which it may never reach.
    closed_hosts: list[str]
    # On a cluster, which of the job's nodes this is, from 0.
    node: int | None = None

    def elapsed(self) -> float:
        return time.monotonic() - self.claimed_at


class Orders(BaseModel):
    """From the supervisor to the keeper. Each message replaces the one before."""

    deadline: Deadline | None
    stop: StopReason | None = None
    # For the log, where the reason alone would puzzle.
    why: str | None = None
    # The run was declared lost, so the job must not go on.
    lost: bool = False
    # Why code, inputs or secrets could not be fetched.
    failure: str | None = None
    # Set once everything is in place. They travel by pipe, so that they are never on disk.
    secrets: dict[str, str] | None = None


class Ending(BaseModel):
    """Written once the last process is gone. With no cause set, the job succeeded."""

    seconds: float = 0
    exit_code: int | None = None
    stopped: StopReason | None = None
    failure: str | None = None
    lost: str | None = None

    @property
    def succeeded(self) -> bool:
        return not (self.lost or self.failure or self.stopped)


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
        self.tensorboard_places = root / "tensorboard.json"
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
            draft.assign(assignment)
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

    def assign(self, assignment: Assignment) -> None:
        write_whole(self._assignment, assignment.model_dump_json())

    def stop_reason(self) -> StopReason | None:
        with suppress(OSError, ValueError):
            return StopReason(self.stopping.read_text())
        return None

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
        """Call once the job is gone. It may have left folders that the worker can neither list nor empty."""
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


class WakeupPipe:
    """Through it a keeper tells its supervisor that there is output, so that the supervisor need not poll."""

    def __init__(self) -> None:
        self._read_fd, self.write_fd = os.pipe()
        os.set_blocking(self.write_fd, False)
        self._poll = select.poll()
        self._poll.register(self._read_fd, select.POLLIN)

    def wait(self, seconds: float) -> None:
        """Returns at once if there was a write since the last call, or if no writer is left."""
        if self._poll.poll(seconds * 1000):
            os.read(self._read_fd, _PIPE_BYTES)


def wake(write_fd: int) -> None:
    """Never blocks: a full pipe wakes its reader anyway, and a dead supervisor's successor polls instead."""
    with suppress(OSError):
        os.write(write_fd, b".")
