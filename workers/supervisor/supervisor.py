import hashlib
import logging
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.files.storage import default_storage
from django.db import connection, transaction

from heldout.capture.log import MEBIBYTE, Log
from recipes.actions.conclude import conclude_if_quick
from runs.actions.outputs import UnstoredFile, masker_for, record_unstored
from runs.actions.workers import orders_of, record_ending, record_exit, renew, was_released_by_owner
from runs.models import Run, UnstoredFiles
from runs.protocol.spec import KILL_MARGIN_SECONDS, RunSpec, StoredFile
from runs.protocol.vocabulary import RunKind, Status, StopReason
from runs.runtimes import processes
from runs.runtimes.archives import path_inside
from runs.runtimes.capture import EventsFile, Masker
from runs.runtimes.folder import START_SECONDS, Assignment, Ending, JobError, Orders, RunFolder, WakeupPipe
from runs.runtimes.registry import bury
from teams.actions.secrets import reveal
from teams.refusals import Conflict, Refused
from workers import unstored
from workers.host import deadline_of
from workers.outages import Chore, allow_long_transaction, beat_seconds, guard_connections
from workers.supervisor.outputs import NO_ROOM, Outputs
from workers.supervisor.spools import Spools

# MERGED link.py: The supervisor's end of the pipe to the keeper.
TICK_SECONDS = 0.1
LONGEST_SLEEP_SECONDS = 5


class KeeperLink:
    """Without `start` there is no pipe: the keeper, if it lives, has seen its supervisor die and is ending the job."""

    def __init__(self, folder: RunFolder, *, start: bool) -> None:
        self.assignment = folder.assignment()
        self.started_here = start
        self._folder = folder
        self._orders = Orders(deadline=self.assignment.deadline)
        self._writing = threading.Lock()
        self._wakeup = WakeupPipe()
        self._keeper = self._start() if start else None
        os.close(self._wakeup.write_fd)
        # Loading Django is billed, and can take much of a small limit. This early, the run cannot have been given up.
        if start and not _needs_staging(self.assignment.spec) and self.assignment.elapsed() < START_SECONDS / 2:
            self.order(secrets={})

    def order(self, **changes: Any) -> None:
        with self._writing:
            before, self._orders = self._orders, self._orders.model_copy(update=changes)
            if self._orders != before and self._keeper and self._keeper.stdin:
                with suppress(BrokenPipeError):
                    self._keeper.stdin.write(self._orders.model_dump_json().encode() + b"\n")
                    self._keeper.stdin.flush()

    def wait_for_output(self, seconds: float) -> None:
        """Without a keeper to say that there is some, it does not wait."""
        self._wakeup.wait(seconds)

    def wait(self) -> None:
        """Returns when the last process is gone and the folder holds an ending."""
        if self._keeper:
            self._wait_for(self._keeper)
        else:
            while self._folder.has_keeper():
                time.sleep(TICK_SECONDS)
        bury(self._folder, own=self.started_here)
        processes.reap()

    def _wait_for(self, keeper: subprocess.Popen[bytes]) -> None:
        """On a thread, because `wait` with a timeout would wake twenty times a second."""
        waiting = threading.Thread(target=keeper.wait, daemon=True)
        waiting.start()
        while waiting.is_alive():
            if self._is_overdue():
                keeper.kill()
            waiting.join(min(max(self._seconds_until_overdue(), TICK_SECONDS), LONGEST_SLEEP_SECONDS))

    def _seconds_until_overdue(self) -> float:
        deadline = self._orders.deadline
        return deadline.seconds + KILL_MARGIN_SECONDS / 2 - self.assignment.elapsed() if deadline else math.inf

    def _is_overdue(self) -> bool:
        """The keeper should have killed the job by now, so it must be frozen."""
        late = self._seconds_until_overdue() < 0
        return late and not self._folder.killing.exists() and bool(processes.marked(self.assignment.run_id))

    def _start(self) -> subprocess.Popen[bytes]:
        processes.adopt_orphans()
        lock = self._folder.lock_as_keeper()
        assert lock is not None, "a run is started once"
        wakeup_fd = self._wakeup.write_fd
        command = [sys.executable, "-P", "-m", "runs.runtimes.keeper", str(self._folder.root), str(wakeup_fd)]
        try:
            return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[lock, wakeup_fd], start_new_session=True)
        finally:
            os.close(lock)


def _needs_staging(spec: RunSpec) -> bool:
    return bool(spec.secrets or spec.inputs or spec.resume is not None or (spec.code and spec.code.archive))


# MERGED staging.py: Copies a run's code, inputs and earlier outputs from storage into its folder.
def secrets_of(assignment: Assignment) -> dict[str, str]:
    if not assignment.spec.secrets:
        return {}
    return reveal(Run.objects.get(pk=assignment.run_id).team, assignment.spec.secrets)


def stage(spec: RunSpec, folder: RunFolder, cancelled: threading.Event) -> None:
    if spec.code and spec.code.archive:
        _fetch(spec.code.archive, folder.archive, cancelled)
    places = [(folder.inputs / item.name, item.files) for item in spec.inputs if not item.folder]
    for root, files in places + ([] if spec.resume is None else [(folder.resume, spec.resume)]):
        fetch_files(files, root, cancelled)


def fetch_files(files: list[StoredFile], root: Path, cancelled: threading.Event) -> None:
    root.mkdir(exist_ok=True)
    for file in files:
        _fetch(file, path_inside(root, file.path, "An input"), cancelled)


def _fetch(file: StoredFile, target: Path, cancelled: threading.Event) -> None:
    digest = hashlib.sha256()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with default_storage.open(file.key) as source, target.open("wb") as copy:
            while not cancelled.is_set() and (block := source.read(MEBIBYTE)):
                digest.update(block)
                copy.write(block)
    except OSError as error:
        raise JobError(f"{file.path} could not be copied from storage: {error.strerror or error}.") from None
    if digest.hexdigest() != file.sha256:
        raise JobError(f"The stored copy of {file.path} does not match its hash, so the job was not started.")


# MERGED supervisor.py: Stands between one run's folder and the database. Every step can be repeated, by this process
# MERGED or a later one.
BEAT_SECONDS = 1
RENEWAL_SECONDS = 5
SPOOL_LOOK_SECONDS = 0.25
# The keeper does not wake us for all of its own notes in the log.
QUIET_SECONDS = 2
NOT_DECLARED = "no declared output matches it"
logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, folder: RunFolder, link: KeeperLink) -> None:
        self._folder = folder
        self._link = link
        self._assignment = link.assignment
        self._run_id = link.assignment.run_id
        self._spools = Spools(self._run_id, folder)
        self._outputs = Outputs(link.assignment, folder)
        self._beat = beat_seconds(BEAT_SECONDS)
        self._staged = not link.started_here
        self._exited = threading.Event()
        self._known: object = None
        self._renewal_due = 0.0
        self._secrets: list[str] = []
        self._kept: set[Path] | None = None

    def supervise(self) -> None:
        guard_connections(idle_seconds=settings.LEASE_SECONDS)
        renewal = self._chore("renew the lease", self._renew)
        # If the run was given up while this process was starting, the keeper hears so before it may start the job.
        renewal.attempt()
        connection.close()
        renewal.repeat(self._beat, threading.Event())
        pause = beat_seconds(SPOOL_LOOK_SECONDS)
        threads = [
            self._chore("deliver the log and events", self._follow_spools).repeat(pause, self._exited),
            self._chore("move the files", self._move_files).repeat(self._beat, self._exited),
        ]
        self._link.wait()
        self._exited.set()
        ending = self._folder.ending()
        assert ending
        if self._insist("record the exit", lambda: record_exit(self._run_id, ending)):
            for thread in threads:
                thread.join()
            self._insist("store the last results", lambda: self._finish(ending))

    def _chore(self, what: str, work: Callable[[], object]) -> Chore:
        return Chore(f"{what} of run {self._run_id}", work)

    def _insist(self, what: str, work: Callable[[], object]) -> bool:
        """Gives up only for a worker that is leaving. The folder then waits for its return."""
        chore = self._chore(what, work)
        while not chore.attempt():
            if self._folder.is_hurried():
                return False
            time.sleep(self._beat)
        return True

    def _renew(self) -> None:
        """A renewal writes, and the job may need the processor, so most beats only look for news."""
        now, stopping = time.monotonic(), self._stopping()
        news = (orders_of(self._run_id), stopping)
        if news == self._known and now < self._renewal_due:
            return
        # Never the clock: what the keeper has vouched for cannot run ahead of the final bill.
        run = renew(self._run_id, self._folder.last_alive(), stopping)
        self._known, self._renewal_due = news, now + beat_seconds(RENEWAL_SECONDS) - self._beat / 2
        self._link.order(
            deadline=deadline_of(run),
            stop=StopReason.USER if run.stop_requested == StopReason.USER else None,
            lost=run.status == Status.LOST,
        )

    def _stopping(self) -> StopReason | None:
        with suppress(OSError, ValueError):
            return StopReason(self._folder.stopping.read_text())
        return None

    def _follow_spools(self) -> None:
        if self._spools.is_up_to_date:
            self._link.wait_for_output(QUIET_SECONDS)
        self._spools.follow()

    def _move_files(self) -> None:
        if self._staged:
            self._outputs.follow()
            return
        try:
            secrets = secrets_of(self._assignment)
            stage(self._assignment.spec, self._folder, self._exited)
        except (JobError, Refused) as error:
            self._link.order(failure=str(error))
        else:
            self._secrets = list(secrets.values())
            self._outputs.watch_for(self._secrets)
            self._link.order(secrets=secrets)
        self._staged = True

    def _finish(self, ending: Ending) -> None:
        try:
            self._deliver_the_rest(ending)
            files = self._unstored_files()
            with transaction.atomic():
                record_ending(self._run_id, ending)
                record_unstored(self._run_id, files)
                self._conclude()
        except Conflict:
            if was_released_by_owner(self._run_id):
                place = self._folder.set_aside()
                logger.warning(
                    "Run %s was released before all of it was stored. Its files are in %s.", self._run_id, place
                )
                return
        if UnstoredFiles.objects.filter(run_id=self._run_id).exists():
            unstored.keep(self._folder, self._kept)
        else:
            self._folder.remove()

    def _unstored_files(self) -> list[UnstoredFile]:
        run, reasons = Run.objects.get(pk=self._run_id), {}
        # Heldout's own jobs declare all that is worth keeping. Without a provenance, the command never started.
        if run.kind == RunKind.CUSTOM and not run.checks_tasks and self._folder.provenance.exists():
            reasons = dict.fromkeys(set(unstored.made_files(self._folder)) - self._outputs.stored(), NOT_DECLARED)
        if self._spools.has_log_left():
            reasons |= dict.fromkeys(self._folder.log.path.iterdir(), NO_ROOM)
        masker, quota = masker_for(run.team_id, *self._secrets), self._assignment.disk_mb * MEBIBYTE
        files = unstored.describe(self._folder, reasons | self._outputs.left_out(), masker, quota)
        self._kept = set(files)
        return list(files.values())

    def _deliver_the_rest(self, ending: Ending) -> None:
        if ending.lost:
            # A keeper that died may have left lines unread. Without the secrets they could not be masked.
            with suppress(Refused):
                EventsFile(self._folder, Masker(secrets_of(self._assignment).values())).drain()
        self._spools.deliver(last=True)
        self._folder.regain_access()
        self._outputs.collect(succeeded=not (ending.lost or ending.failure or ending.stopped))
        for sentence in self._outputs.notes():
            Log(self._folder.log, self._assignment.log_limit_mb).note(sentence)
        self._spools.deliver(last=True)

    def _conclude(self) -> None:
        """With the final status, so that a script which waits for it finds the comparison too."""
        try:
            with transaction.atomic():
                allow_long_transaction()
                conclude_if_quick(self._run_id)
        except Exception:
            logger.exception("Run %s could not be concluded; the reconciler will try again.", self._run_id)
