"""A worker's life, from its registration to its shutdown."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from decimal import Decimal
from functools import partial
from pathlib import Path

from celery.worker import WorkController
from django.conf import settings
from django.db import close_old_connections

from environments.harnesses.offer import advertised
from recipes.runtime import worker_labels
from runs.actions.launch import WAKE_TASK, queue_of
from runs.actions.workers import change_offer, go_offline, heartbeat, register_worker
from runs.runtimes.cloud import BadPrices
from runs.runtimes.environment import find_gpus
from runs.runtimes.folder import try_lock
from runs.runtimes.registry import available_runtimes
from workers import unstored
from workers.celery import app
from workers.clusters.offers import Clusters
from workers.grader_checks import GraderChecks
from workers.host import Host
from workers.outages import RetriedTask, beat_seconds
from workers.plays import Plays
from workers.reconciler.duties import start_reconciler

RESTART_PAUSE_SECONDS = 1
logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5
HEARTBEAT_SECONDS = 5
UNSTORED_SECONDS = 2


class _Signals:
    """The first asks for a shutdown. A second Ctrl-C, or SIGQUIT, takes away the jobs' grace period."""

    def __init__(self) -> None:
        self.stop = self.hurry = False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, self._receive)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])  # `heldout up` holds them back until now.

    def _receive(self, number: int, _: object) -> None:
        self.hurry |= number == signal.SIGQUIT or (self.stop and number == signal.SIGINT)
        self.stop = True


def work(name: str, price_per_hour: Decimal, slots: int | None) -> None:
    signals, stopped = _Signals(), threading.Event()
    home = _take_home(name)
    gpus, labels = find_gpus(), worker_labels()
    worker = register_worker(
        name,
        price_per_hour=price_per_hour,
        slots=slots or max(1, len(gpus)),
        gpus=gpus,
        runtimes=available_runtimes(),
        folders=_input_folders(),
        **_with_harnesses(labels),
    )
    host = Host(worker, home)
    clusters = Clusters(labels, stopped)
    plays, checks = Plays(worker), GraderChecks(worker)

    def poll_both() -> None:
        plays.poll()
        checks.poll()

    poll = RetriedTask("poll plays and grader checks", poll_both)
    _start_consumer(host, poll, clusters)
    # In case the broker has lost a wake-up.
    poll.repeat(beat_seconds(HEARTBEAT_SECONDS), stopped)
    beating = RetriedTask("send a heartbeat", partial(_beat, host, labels)).repeat(
        beat_seconds(HEARTBEAT_SECONDS), stopped
    )
    start_reconciler(stopped)
    kept = RetriedTask("store or remove unstored files", partial(unstored.poll, worker, home))
    kept.repeat(beat_seconds(UNSTORED_SECONDS), stopped)
    recover = RetriedTask("look for jobs without a supervisor", host.recover_orphans)
    while not signals.stop:
        recover.attempt()
        time.sleep(TICK_SECONDS)
    stopped.set()
    host.close()
    plays.close()
    checks.close()
    _shut_down(host, signals, recover, beating)
    clusters.close(HEARTBEAT_SECONDS)


def _take_home(name: str) -> Path:
    home: Path = settings.DATA_DIR / "jobs" / name
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    unstored.root_folder().mkdir(mode=0o700, exist_ok=True)
    if try_lock(home) is None:
        raise SystemExit(f"A worker named {name} is already running on {settings.DATA_DIR}.")
    return home


def _input_folders() -> list[str]:
    for name, path in settings.INPUT_FOLDERS.items():
        if not (Path(path).is_absolute() and Path(path).is_dir()):
            raise SystemExit(f"Error: HELDOUT_INPUT_FOLDERS takes NAME=/path pairs, and {name!r} names no folder.")
    return sorted(settings.INPUT_FOLDERS)


def _with_harnesses(labels: dict[str, str]) -> dict[str, object]:
    try:
        harnesses, qualified = advertised()
    except BadPrices as error:
        raise SystemExit(f"Error: {error}") from None
    return {"harnesses": harnesses, "labels": labels | qualified}


def _beat(host: Host, labels: dict[str, str]) -> None:
    heartbeat(host.worker)
    host.end_folderless_runs()
    # A harness may be installed while the worker runs.
    change_offer(host.worker, **_with_harnesses(labels))


def _start_consumer(host: Host, poll: RetriedTask, clusters: Clusters) -> None:
    """On a thread, so that a broker that is away can hold up neither the heartbeat nor a shutdown.

    Celery's one task carries no data, so losing or repeating a message does no harm.
    """
    claim = RetriedTask("claim a run", host.claim_runs)

    @app.task(name=WAKE_TASK)
    def wake() -> None:
        close_old_connections()
        clusters.wake()
        claim.attempt()
        poll.attempt()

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


def _shut_down(host: Host, signals: _Signals, recover: RetriedTask, beating: threading.Thread) -> None:
    """What cannot be delivered now stays in its folder, and is delivered when this worker next starts."""
    locks = []
    for folder in host.folders():
        with suppress(OSError):
            locks.append(folder.announce_shutdown())
    beating.join()
    leave = RetriedTask("go offline", partial(go_offline, host.worker))
    while True:
        reachable = leave.attempt()
        if signals.hurry or not host.folders() or (not reachable and host.jobs_have_ended()):
            break
        recover.attempt()
        time.sleep(TICK_SECONDS)
    for lock in filter(None, locks):
        os.close(lock)
    while host.has_supervisors():
        time.sleep(TICK_SECONDS)
