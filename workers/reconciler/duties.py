"""What is done periodically. Every worker offers, and an advisory lock lets one at a time do each duty."""

import threading
import zlib
from collections.abc import Callable
from functools import partial

from django.db import connection

from recipes.actions.conclude import conclude_pending
from recipes.regrade import regrader
from runs.actions.deletion import finish_deletions
from runs.actions.evidence import recheck_due
from runs.actions.external import mark_idle_lost
from runs.actions.ingest.outlines import outline_live_runs
from runs.actions.wake import wake_workers
from runs.actions.webhooks.outbox import deliver_webhooks
from runs.models import Run
from runs.protocol.vocabulary import Status
from workers.connections import guard_connections
from workers.pacing import Chore, beat_seconds
from workers.reconciler.leases import LeaseWatch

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
