"""Carries one run's results from its folder to the database. This process or a later one can repeat any step."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from django.conf import settings
from django.db import connection, transaction

from heldout.capture.log import MEBIBYTE, Log
from recipes.actions.conclude import conclude_if_quick
from recipes.actions.endpoints import RunAccount
from runs.actions.outputs import Origin, masker_for, remove_output, store_output
from runs.actions.storage import StorageFull
from runs.actions.unstored import UnstoredFile, record_unstored
from runs.actions.workers import orders_of, record_ending, record_exit, renew, was_released_by_owner
from runs.models import Output, Run, UnstoredFiles
from runs.protocol.endpoints import GATEWAY_VARIABLE
from runs.protocol.vocabulary import Status, StopReason
from runs.runtimes.capture import EventsFile, tensorboard_files
from runs.runtimes.folder import Assignment, Ending, JobError, RunFolder
from runs.runtimes.masking import Masker
from teams.actions.secrets import reveal
from teams.refusals import Conflict, Refused
from workers import unstored
from workers.host import deadline_of
from workers.made_files import made_files
from workers.outages import RetriedTask, allow_long_transaction, beat_seconds, guard_connections
from workers.staging import stage
from workers.storage import read_stored
from workers.supervisor.link import KeeperLink
from workers.supervisor.outputs import NO_ROOM, NOT_DECLARED, FileFacts, Outputs, Readable
from workers.supervisor.spools import Spools

BEAT_SECONDS = 1
RENEWAL_SECONDS = 5
SPOOL_POLL_SECONDS = 0.25
# The keeper does not wake us for all of its own notes in the log.
QUIET_SECONDS = 2
STOP_NOTICE_SECONDS = 10
logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, folder: RunFolder, link: KeeperLink) -> None:
        self._folder = folder
        self._link = link
        self._assignment = link.assignment
        self._run_id = link.assignment.run_id
        self._spools = Spools(self._run_id, folder)
        self._outputs = Outputs(link.assignment, folder, _StoredOutputs(self._run_id))
        self._beat = beat_seconds(BEAT_SECONDS)
        self._staged = not link.started_here
        self._exited = threading.Event()
        self._known: object = None
        self._renewal_due = 0.0
        self._secrets: list[str] = []
        self._kept: set[Path] | None = None
        # Held from reading the run's costs to ordering its deadline, so that an older one cannot replace a newer.
        self._billing = threading.Lock()
        self._out_of_money = False

    def supervise(self) -> None:
        guard_connections(idle_seconds=settings.LEASE_SECONDS)
        renewal = self._task("renew the lease", self._renew)
        # If the run was given up while this process was starting, the keeper hears so before it may start the job.
        renewal.attempt()
        connection.close()
        renewal.repeat(self._beat, threading.Event())
        pause = beat_seconds(SPOOL_POLL_SECONDS)
        threads = [
            self._task("deliver the log and events", self._follow_spools).repeat(pause, self._exited),
            self._task("move the files", self._move_files).repeat(self._beat, self._exited),
        ]
        self._link.wait()
        self._exited.set()
        ending = self._folder.ending()
        assert ending
        if self._retry("record the exit", lambda: record_exit(self._run_id, ending)):
            for thread in threads:
                thread.join()
            self._retry("store the last results", lambda: self._finish(ending))

    def _task(self, what: str, work: Callable[[], object]) -> RetriedTask:
        return RetriedTask(f"{what} of run {self._run_id}", work)

    def _retry(self, what: str, work: Callable[[], object]) -> bool:
        """Gives up only for a worker that is leaving. The folder then waits for its return."""
        task = self._task(what, work)
        while not task.attempt():
            if self._folder.is_hurried():
                return False
            time.sleep(self._beat)
        return True

    def _renew(self) -> None:
        """A renewal writes, and the job may need the processor, so most beats only check for changed orders."""
        now, stopping = time.monotonic(), self._folder.stop_reason()
        state = (orders_of(self._run_id), stopping)
        if state == self._known and now < self._renewal_due:
            return
        # Billed up to the keeper's last report and not by the clock, so that it cannot exceed the final bill.
        with self._billing:
            self._order(renew(self._run_id, self._folder.last_alive(), stopping))
        self._known, self._renewal_due = state, now + beat_seconds(RENEWAL_SECONDS) - self._beat / 2

    def _order(self, run: Run) -> None:
        stop = StopReason.SPENDING_LIMIT if self._out_of_money else None
        self._link.order(
            deadline=deadline_of(run),
            stop=StopReason.USER if run.stop_requested == StopReason.USER else stop,
            lost=run.status == Status.LOST,
        )

    def _open_gateway(self) -> dict[str, str]:
        """The variable by which the job finds it."""
        # Its client takes half a second to import, which other runs need not pay for.
        from workers.supervisor.gateway import Gateway

        run = Run.objects.select_related("chat").get(pk=self._run_id)
        account = RunAccount(run, self._assignment.elapsed, self._move_deadline)
        return {GATEWAY_VARIABLE: Gateway(run, account, self._stop_at_limit).url}

    def _move_deadline(self) -> None:
        with self._billing:
            self._order(Run.with_deleted.defer("spec", "request").get(pk=self._run_id))

    def _stop_at_limit(self, why: str) -> None:
        """Waits for the keeper, or a job that gave up at once would be taken to have failed."""
        with self._billing:
            self._out_of_money = True
            self._link.order(stop=StopReason.SPENDING_LIMIT, why=why)
        end = time.monotonic() + STOP_NOTICE_SECONDS
        while not self._folder.stop_reason() and time.monotonic() < end:
            time.sleep(SPOOL_POLL_SECONDS)

    def _follow_spools(self) -> None:
        if self._spools.is_up_to_date:
            self._link.wait_for_output(QUIET_SECONDS)
        self._spools.follow()

    def _move_files(self) -> None:
        if self._staged:
            self._outputs.follow()
            return
        try:
            secrets = _secrets_of(self._assignment)
            stage(self._assignment.spec, self._folder, self._exited, read_stored)
            secrets |= self._open_gateway() if self._assignment.spec.needs_gateway else {}
        except (JobError, Refused) as error:
            self._link.order(failure=str(error))
        else:
            self._secrets = list(secrets.values())
            self._outputs.set_secrets(self._secrets)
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
        if run.is_users_command and self._folder.provenance.exists():
            reasons = dict.fromkeys(set(made_files(self._folder)) - self._outputs.stored(), NOT_DECLARED)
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
                masker = Masker(_secrets_of(self._assignment).values())
                EventsFile(self._folder, masker).drain()
                tensorboard_files(self._folder, masker).read()
        self._spools.deliver(last=True)
        self._folder.regain_access()
        self._outputs.collect(succeeded=ending.succeeded)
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


class _StoredOutputs:
    def __init__(self, run_id: UUID) -> None:
        self._run_id = run_id

    def paths(self) -> list[str]:
        return list(Output.objects.filter(run_id=self._run_id).values_list("path", flat=True))

    def store(self, path: str, source: Readable, facts: FileFacts) -> bool:
        try:
            store_output(self._run_id, path, source, Origin(*facts))
        except StorageFull:
            return False
        return True

    def remove(self, path: str) -> None:
        remove_output(self._run_id, path)


def _secrets_of(assignment: Assignment) -> dict[str, str]:
    if not assignment.spec.secrets:
        return {}
    return reveal(Run.objects.get(pk=assignment.run_id).team, assignment.spec.secrets)
