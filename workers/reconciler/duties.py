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
from runs.actions.ingest.metrics import outline_live_runs
from runs.actions.launch import wake_workers
from runs.actions.webhooks.delivery import deliver_webhooks
from runs.actions.workers import mark_expired_lost
from runs.models import Run
from runs.protocol.vocabulary import Status
from workers.outages import Chore, beat_seconds, guard_connections

# MERGED leases.py:
logger = logging.getLogger(__name__)


class LeaseWatch:
    """Silence counts against a run only once the database has been there to hear it for a whole lease."""

    def __init__(self) -> None:
        self._last_look: datetime | None = None
        self._steady_since: datetime | None = None

    def look(self) -> bool:
        """Whether silence could be judged."""
        lease = timedelta(seconds=settings.LEASE_SECONDS)
        # If the query fails, the last look stays forgotten. A database that was frozen shows as a gap instead.
        last_look, self._last_look = self._last_look, None
        self._last_look = now = _database_time()
        if last_look is None or self._steady_since is None or now - last_look > lease / 2:
            self._steady_since = now
        if now - self._steady_since < lease:
            return False
        for run_id in mark_expired_lost(now):
            logger.warning("Run %s is lost: its lease expired.", run_id)
        return True


def _database_time() -> datetime:
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp()")
        now: datetime = cursor.fetchone()[0]
    return now


# MERGED duties.py: What is done periodically. Every worker offers, and an advisory lock lets one at a time do each
# MERGED duty.
RECONCILE_SECONDS = 5
RECHECK_SECONDS = 60


def start_reconciler(until: threading.Event) -> None:
    """A thread for each duty, so that a slow webhook or a large check delays nothing else."""
    guard_connections()
    often = beat_seconds(RECONCILE_SECONDS)
    duties: list[tuple[str, Callable[[], object], float]] = [
        ("look for lost runs", partial(_look_for_lost, LeaseWatch()), often),
        ("send queued runs again", _send_queued, often),
        ("conclude runs", conclude_pending, often),
        ("thin long metrics", outline_live_runs, often),
        ("check evidence again", partial(recheck_due, regrader), RECHECK_SECONDS),
        ("finish deletions", finish_deletions, often),
        ("deliver webhooks", deliver_webhooks, often),
    ]
    for what, duty, seconds in duties:
        Chore(what, partial(_alone, what, duty)).repeat(seconds, until)


def _alone(what: str, duty: Callable[[], object]) -> None:
    """If the duty fails, its `Chore` closes the connection, which frees the lock."""
    key = zlib.crc32(f"heldout: {what}".encode())
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_try_advisory_lock(%s)", [key])
        if cursor.fetchone()[0]:
            duty()
            cursor.execute("SELECT pg_advisory_unlock(%s)", [key])


def _look_for_lost(watch: LeaseWatch) -> None:
    if watch.look():
        mark_idle_lost()


def _send_queued() -> None:
    if Run.objects.filter(status=Status.QUEUED, concluded_at=None).exists():
        wake_workers()
