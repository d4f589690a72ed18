"""Periodic work. Every worker tries each duty, and an advisory lock lets one at a time do it."""

import logging
import threading
import zlib
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from django.conf import settings
from django.db import connection

from recipes.actions.conclude import conclude_pending
from recipes.regrade import regrader
from runs.actions.deletion import finish_deletions
from runs.actions.evidence import recheck_due
from runs.actions.external import mark_idle_lost
from runs.actions.indexing import index_transcripts
from runs.actions.ingest.metrics import outline_all_runs, outline_live_runs
from runs.actions.launch import wake_workers
from runs.actions.media import discard_unused_media
from runs.actions.webhooks.delivery import deliver_webhooks
from runs.actions.workers import mark_expired_lost
from runs.models import Run
from runs.protocol.vocabulary import Status
from workers.outages import RetriedTask, beat_seconds, guard_connections

logger = logging.getLogger(__name__)

RECONCILE_SECONDS = 5
RECHECK_SECONDS = 60
OUTLINE_SECONDS = 3600


class _LeaseWatch:
    """Marks runs as lost, but only once the database has been up for a whole lease, so that they could renew it."""

    def __init__(self) -> None:
        self._last_check: datetime | None = None
        self._up_since: datetime | None = None

    def check(self) -> bool:
        """Whether the database has been up for long enough."""
        lease = timedelta(seconds=settings.LEASE_SECONDS)
        # If the query fails, the last check stays forgotten. A database that was frozen shows as a gap instead.
        last_check, self._last_check = self._last_check, None
        self._last_check = now = _database_time()
        if last_check is None or self._up_since is None or now - last_check > lease / 2:
            self._up_since = now
        if now - self._up_since < lease:
            return False
        for run_id in mark_expired_lost(now):
            logger.warning("Run %s is lost: its lease expired.", run_id)
        return True


def start_reconciler(until: threading.Event) -> None:
    """A thread for each duty, so that a slow webhook or a large check delays nothing else."""
    guard_connections()
    often = beat_seconds(RECONCILE_SECONDS)
    duties: list[tuple[str, Callable[[], object], float]] = [
        ("look for lost runs", partial(_mark_lost, _LeaseWatch()), often),
        ("send queued runs again", _send_queued, often),
        ("conclude runs", conclude_pending, often),
        ("thin long metrics", outline_live_runs, often),
        ("index transcripts", index_transcripts, often),
        ("thin older metrics", outline_all_runs, OUTLINE_SECONDS),
        ("check evidence again", partial(recheck_due, regrader), RECHECK_SECONDS),
        ("finish deletions", finish_deletions, often),
        ("remove unused media", discard_unused_media, RECHECK_SECONDS),
        ("deliver webhooks", deliver_webhooks, often),
    ]
    for what, duty, seconds in duties:
        RetriedTask(what, partial(_with_lock, what, duty)).repeat(seconds, until)


def _with_lock(what: str, duty: Callable[[], object]) -> None:
    """If the duty fails, its `RetriedTask` closes the connection, which frees the lock."""
    key = zlib.crc32(f"heldout: {what}".encode())
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_try_advisory_lock(%s)", [key])
        if cursor.fetchone()[0]:
            duty()
            cursor.execute("SELECT pg_advisory_unlock(%s)", [key])


def _database_time() -> datetime:
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp()")
        now: datetime = cursor.fetchone()[0]
    return now


def _mark_lost(watch: _LeaseWatch) -> None:
    if watch.check():
        mark_idle_lost()


def _send_queued() -> None:
    if Run.objects.filter(status=Status.QUEUED, concluded_at=None).exists():
        wake_workers()
