"""Moves a run's log and events from their spools into the console, each byte exactly once."""

import json
import logging
import time
from collections.abc import Callable
from uuid import UUID

from psycopg.errors import FeatureNotSupported, UndefinedColumn, UndefinedTable

from heldout.capture.log import MEBIBYTE
from runs.actions.storage import append_log, is_disk_full
from runs.actions.workers import deliver_events, delivered_offsets, record_provenance
from runs.protocol.events import EventError
from runs.runtimes.folder import RunFolder
from teams.refusals import Conflict
from workers.outages import OUTAGES

LOG_CHUNK_BYTES = 8 * MEBIBYTE
BATCH_BYTES = MEBIBYTE
BATCH_LINES = 2000
# The least time between deliveries. A small batch costs about what a large one does, and each piece of log is a file.
EVENTS_SECONDS = 0.5
LOG_SECONDS = 2
# An upgrade is half done: the code is new and the database not yet, or the reverse. The events wait for the rest.
_OTHER_SCHEMA = (UndefinedColumn, UndefinedTable, FeatureNotSupported)
logger = logging.getLogger(__name__)


class Spools:
    def __init__(self, run_id: UUID, folder: RunFolder) -> None:
        self._run_id = run_id
        self._folder = folder
        self._log_at = self._events_at = -1
        self._log_due = self._events_due = 0.0
        self._has_provenance = False
        # Whether the last `follow` delivered all that it found.
        self.is_up_to_date = False

    def follow(self) -> None:
        """What comes after a quiet spell goes at once, and sustained output in batches. Silence costs no query."""
        self.is_up_to_date = False
        self._prepare()
        now, log_end, events_end = time.monotonic(), self._folder.log.size(), self._folder.events.size()
        if log_is_due := now >= self._log_due and log_end > self._log_at:
            self._log_due = now + LOG_SECONDS
        if events_are_due := now >= self._events_due and events_end > self._events_at:
            self._events_due = now + EVENTS_SECONDS
        self._send(log_end if log_is_due else 0, events_end if events_are_due else 0, last=False)
        self.is_up_to_date = self._has_provenance and self._log_at >= log_end and self._events_at >= events_end

    def deliver(self, *, last: bool = False) -> None:
        """All that is there now."""
        self._prepare()
        self._send(self._folder.log.size(), end := self._folder.events.size(), last=last)
        if last and (gap := end - self._events_at) > 0:
            self._store_at([EventError(f"{gap:,} bytes of events could not be read from the worker's spool.")], gap)

    def has_log_left(self) -> bool:
        return self._log_at < self._folder.log.size()

    def _prepare(self) -> None:
        if self._log_at < 0:
            self._log_at, self._events_at = delivered_offsets(self._run_id)
        if not self._has_provenance and self._folder.provenance.exists():
            record_provenance(self._run_id, json.loads(self._folder.provenance.read_bytes()))
            self._has_provenance = True

    def _send(self, log_end: int, events_end: int, *, last: bool) -> None:
        # In turns, so that a flood of one does not hold back the other.
        while (self._events_at < events_end and self._send_events(last)) | (
            self._log_at < log_end and self._send_log(last)
        ):
            pass

    def _send_log(self, last: bool) -> bool:
        if data := self._folder.log.read(self._log_at, LOG_CHUNK_BYTES):
            try:
                self._log_at = append_log(self._run_id, data, self._log_at)
            except OSError as error:
                # The run must end all the same. The rest of its log is kept with its unstored files.
                if last and is_disk_full(error):
                    return False
                raise
            self._folder.log.discard_before(self._log_at)
        return bool(data)

    def _send_events(self, last: bool) -> bool:
        size = BATCH_BYTES
        while b"\n" not in (data := self._folder.events.read(self._events_at, size)) and len(data) == size:
            size *= 4
        *lines, unfinished = data.split(b"\n", BATCH_LINES)
        if lines:
            store_leading(self._run_id, lines, self._store_at)
        elif last and unfinished:
            self._store_at([unfinished], len(unfinished))
        else:
            return False
        self._folder.events.discard_before(self._events_at)
        return True

    def _store_at(self, items: list[object], size: int) -> None:
        self._events_at = deliver_events(self._run_id, items, self._events_at, self._events_at + size)


def store_leading(run_id: UUID, lines: list[bytes], store: Callable[[list[object], int], object]) -> int:
    """Stores the first lines and says how many. `store` also gets their size in the spool.

    A batch that fails for its content is halved, so that one event can never block those behind it.
    """
    size = sum(map(len, lines)) + len(lines)
    try:
        store(list(lines), size)
    except (*OUTAGES, Conflict):
        raise
    except Exception as error:
        if isinstance(error.__cause__, _OTHER_SCHEMA):
            raise
        if len(lines) > 1:
            return store_leading(run_id, lines[: len(lines) // 2], store)
        logger.exception("An event of run %s could not be stored.", run_id)
        store([EventError(f"The event could not be stored ({type(error).__name__}).", lines[0])], size)
    return len(lines)
