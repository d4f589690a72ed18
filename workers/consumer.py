"""The worker's Celery consumer. Its one task carries no data, so losing or repeating a message does no harm."""

import logging
import threading
import time

from celery.worker import WorkController
from django.db import close_old_connections

from runs.actions.wake import WAKE_TASK, queue_of
from workers.celery import app
from workers.host import Host
from workers.pacing import Chore

RESTART_PAUSE_SECONDS = 1
logger = logging.getLogger(__name__)


def start_consumer(host: Host, attend: Chore) -> None:
    """On a thread, so that a broker that is away can hold up neither the heartbeat nor a shutdown."""
    claim = Chore("claim a run", host.claim_runs)

    @app.task(name=WAKE_TASK)
    def wake() -> None:
        close_old_connections()
        claim.attempt()
        attend.attempt()

    threading.Thread(target=_consume, args=[host], name="celery", daemon=True).start()


def _consume(host: Host) -> None:
    while True:
        WorkController(
            app=app,
            hostname=f"heldout@{host.worker.name}",
            queues=[queue_of(host.worker)],
            pool_cls="solo",
            concurrency=1,
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        ).start()
        logger.warning("The Celery consumer stopped, and is being restarted.")
        time.sleep(RESTART_PAUSE_SECONDS)
