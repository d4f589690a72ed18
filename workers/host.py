"""A worker's runs on its own host: it claims them, starts their supervisors, and replaces those that die."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from uuid import UUID

import psutil
from django.conf import settings
from django.db import transaction

from environments.packages.store import STORE_FOLDER, Store
from runs.actions.workers import claim_run, record_ending, record_exit
from runs.models import Run, Worker
from runs.protocol.spec import KILL_MARGIN_SECONDS, seconds_bought
from runs.protocol.vocabulary import RunKind, Runtime, StopReason
from runs.runtimes import processes
from runs.runtimes.egress import Proxy
from runs.runtimes.folder import Assignment, Deadline, Ending, RunFolder, is_locked
from runs.runtimes.registry import end_orphaned_job

POSTGRES_PORT = 5432
REDIS_PORT = 6379
MODEL_HUB = "https://huggingface.co"
PACKAGE_INDEX = ("https://pypi.org", "https://files.pythonhosted.org")

NO_FOLDER = "Its worker was interrupted and has no record of the job."
RESTART_PAUSE_SECONDS = 5
logger = logging.getLogger(__name__)


class Host:
    def __init__(self, worker: Worker, home: Path) -> None:
        self.worker = worker
        self._home = home
        self._open = True
        # Held from a claim until its folder exists, because a claimed run with no folder is taken for lost.
        self._claiming = threading.Lock()
        self._supervisors: dict[Path, subprocess.Popen[bytes]] = {}
        self._recovered_at: dict[Path, float] = {}
        for leftover in home.glob(".*"):
            RunFolder(leftover).remove()

    def folders(self, without: Container[Path] = ()) -> list[RunFolder]:
        paths = (path for path in self._home.iterdir() if path not in without)
        return [RunFolder(path) for path in paths if not path.name.startswith(".")]

    def claim_runs(self) -> None:
        while self._claim_one():
            pass

    def close(self) -> None:
        """Once this returns, no further run starts here."""
        with self._claiming:
            self._open = False

    def jobs_have_ended(self) -> bool:
        return all(folder.ending() for folder in self.folders())

    def has_supervisors(self) -> bool:
        return any(is_locked(folder.root) for folder in self.folders())

    def recover_orphans(self) -> None:
        """Needs no database, so that a job is killed even when its supervisor dies during an outage."""
        now = time.monotonic()
        for root, supervisor in list(self._supervisors.items()):
            if supervisor.poll() is not None:
                del self._supervisors[root]
        self._recovered_at = {root: at for root, at in self._recovered_at.items() if now - at < RESTART_PAUSE_SECONDS}
        for folder in self.folders(without={*self._supervisors.copy(), *self._recovered_at}):
            if (lock := folder.lock_as_supervisor()) is not None:
                self._recovered_at[folder.root] = now
                threading.Thread(target=self._recover, args=[folder, lock], daemon=True).start()

    def end_folderless_runs(self) -> None:
        """The worker died, or lost its connection, between a claim and the making of the run's folder."""
        with self._claiming:
            for run in self.worker.runs.filter(concluded_at=None, ingested_at=None).only("id", "worker"):
                if not (self._home / str(run.id)).exists():
                    _end_without_folder(run.id, Ending(lost=NO_FOLDER))

    def _claim_one(self) -> bool:
        with self._claiming:
            claimed_at = time.monotonic()
            run = claim_run(self.worker) if self._open else None
            if run is None:
                return False
            logger.info("Claimed run %s.", run.id)
            folder = RunFolder(self._home / str(run.id))
            try:
                lock = folder.create(assignment_of(run, self.worker, claimed_at))
            except OSError as error:
                sentence = f"Worker {self.worker.name} could not make the run's folder: {error.strerror}."
                _end_without_folder(run.id, Ending(failure=sentence))
            else:
                self._supervise(folder, lock, "start")
            return True

    def _recover(self, folder: RunFolder, lock: int) -> None:
        logger.warning("Run %s has no supervisor. Its job is ended, and what it produced is stored.", folder.root.name)
        try:
            if not folder.has_keeper():
                with suppress(FileNotFoundError):
                    end_orphaned_job(folder, own=False)
            if self._open:
                folder.forget_shutdown()
        finally:
            self._supervise(folder, lock, "recover")

    def _supervise(self, folder: RunFolder, lock: int, mode: str) -> None:
        """The supervisor inherits the lock, and has a session of its own so that it outlives this process."""
        command = [sys.executable, "-P", "-m", "workers.supervisor", mode, str(folder.root)]
        try:
            self._supervisors[folder.root] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[lock], start_new_session=True
            )
        finally:
            os.close(lock)


@transaction.atomic
def _end_without_folder(run_id: UUID, ending: Ending) -> None:
    # A supervisor removes the folder when it is done, which may have been a moment ago.
    if run := Run.objects.select_for_update(no_key=True).filter(pk=run_id, ingested_at=None).first():
        processes.kill_all(run_id, own=False)
        ending.seconds = float(sum(run.charges.values_list("seconds", flat=True)))
        record_exit(run_id, ending)
        record_ending(run_id, ending)


def deadline_of(run: Run) -> Deadline | None:
    price, limit = run.price_per_hour, run.spending_limit
    limits = {
        StopReason.SPENDING_LIMIT: seconds_bought(limit - run.token_cost, price) if limit and price else None,
        StopReason.TIME_LIMIT: run.time_limit,
    }
    ends = {why: end for why, end in limits.items() if end is not None}
    deadlines = [Deadline(seconds=end - KILL_MARGIN_SECONDS, reason=why) for why, end in ends.items()]
    return min(deadlines, key=lambda deadline: deadline.seconds, default=None)


def assignment_of(run: Run, worker: Worker, claimed_at: float) -> Assignment:
    """What a keeper needs, from a claimed run and this host's settings."""
    spec = run.specification
    cache = cache_folder(settings.DATA_DIR, run)
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Assignment(
        run_id=run.id,
        spec=spec,
        claimed_at=claimed_at,
        worker=worker.name,
        deadline=deadline_of(run),
        gpu_ids=run.gpu_ids,
        threads=max(1, _cores() * worker.slots_for(len(run.gpu_ids)) // worker.slots),
        folders={item.name: Path(settings.INPUT_FOLDERS[item.folder]) for item in spec.inputs if item.folder},
        cache=cache,
        private=settings.DATA_DIR,
        shares_models=shares_models(run),
        log_limit_mb=settings.LOG_LIMIT_MB,
        disk_mb=min(spec.disk_mb or settings.DISK_MB, settings.DISK_MB),
        docker_network=settings.DOCKER_NETWORK,
        open_hosts=open_hosts(),
        closed_hosts=_stores(),
    )


def cache_folder(root: Path, run: Run, *, isolated: bool = False) -> Path:
    """A cache can hold code, such as compiled kernels, and a job can write to it.

    So each team has its own, and what its sandboxes write is never loaded outside one. Where jobs are `isolated`, any
    member may run a plain process, so a command counts as sandboxed and cannot change what a recipe loads.
    """
    is_trusted = run.specification.runtime == Runtime.PROCESS and not (isolated and run.is_users_command)
    return root / "caches" / f"{run.team_id}{'-process' * is_trusted}"


def package_store(team_id: UUID) -> Store:
    """The one that the team's managed jobs use on this host."""
    return Store(settings.DATA_DIR / "caches" / f"{team_id}-process" / STORE_FOLDER, Proxy(open_hosts(), _stores()))


def shares_models(run: Run) -> bool:
    return run.kind == RunKind.MANAGED or (run.specification.runtime == Runtime.PROCESS and run.team.is_operator)


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


def open_hosts() -> list[str]:
    """A script needs its models and packages, also where the operator's network serves them from a private address."""
    places = map(urlsplit, (os.environ.get("HF_ENDPOINT") or MODEL_HUB, *PACKAGE_INDEX))
    mirrors = (f"{place.hostname}:{place.port or (443 if place.scheme == 'https' else 80)}" for place in places)
    return [*settings.SANDBOX_HOSTS, *mirrors]


def _stores() -> list[str]:
    database, broker = settings.DATABASES["default"], urlsplit(settings.CELERY_BROKER_URL)
    places = [(database["HOST"], database["PORT"] or POSTGRES_PORT), (broker.hostname, broker.port or REDIS_PORT)]
    return [
        f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in places if host and "/" not in host
    ]
