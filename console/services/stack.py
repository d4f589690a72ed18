"""A whole console in the foreground, as `heldout up` runs it, and its restart in place."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NoReturn

import psutil
from django.db import OperationalError, connection

from console.services.database import load_django, migrate
from console.services.folder import Addresses, DataFolder, ServiceError, keep_through_exec, kept_lock, try_lock
from console.services.postgres import Postgres
from console.services.servers import Endpoint, Reconciler, Redis, Web, Worker, WorkerOptions, check_broker, find_redis
from console.services.service import kill_group
from console.services.supervision import (
    Interrupts,
    ServiceManager,
    end_leftovers,
    process_record,
    recorded_process,
    say,
)

TICK_SECONDS = 0.1
WATCH_SECONDS = 0.5
DATABASE_WAIT_SECONDS = 2

# Present while an `up` is ready and will heed the signal, which would kill any other process.
READY_FILE = "up.json"
RESTART_SIGNAL = signal.SIGUSR1


@dataclass(frozen=True)
class Stack:
    url: str
    token: str
    sign_in_link: str
    services: ServiceManager
    lock: IO[str]

    def serve(self, seconds: float = float("inf")) -> None:
        # This process may idle for weeks, through restarts of the database.
        connection.close()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.services.revive()
            time.sleep(WATCH_SECONDS)

    def leave_jobs(self) -> None:
        """Kills the worker without stopping its jobs, which then outlive this stack and report to the next."""
        if worker := self.services.children.pop(Worker.name, None):
            kill_group(worker.process.pid)
            worker.process.wait()

    def keep_folder(self) -> None:
        """For the next stack of this process. A backup would otherwise take the folder, to start its database."""
        keep_through_exec(self.lock)


@contextlib.contextmanager
def running_stack(
    folder: DataFolder, host: str, port: int, offer: WorkerOptions | None, *, restarted: bool = False
) -> Iterator[Stack]:
    """Ctrl-C and SIGTERM come out of this as KeyboardInterrupt, once everything has stopped."""
    interrupts = Interrupts()
    folder.prepare()
    with _lock(folder) as lock:
        end_leftovers(folder)
        endpoint = Endpoint.free(host, port)
        worker = Worker(folder, offer) if offer else None
        with ServiceManager(folder) as services:
            try:
                _start_stores(services, endpoint)
                services.start(Web(folder, endpoint))
                if restarted:
                    # Once there is a worker, a start that fails stops its jobs.
                    services.wait_until_ready()
                services.start(worker or Reconciler(folder))
                services.wait_until_ready()
                yield _open(services, endpoint, lock)
            except KeyboardInterrupt:
                say("Stopping. Running jobs get their grace period; Ctrl-C again kills them.")
                raise
            finally:
                interrupts.hold()
                if worker and worker.name in services.children:
                    _stop_jobs(services, worker, interrupts)


def _lock(folder: DataFolder) -> IO[str]:
    if lock := kept_lock() or try_lock(folder.lock):
        return lock
    raise ServiceError(
        f"Heldout is already running on {folder.path}, or a command such as `heldout backup` is; "
        "let that end first, or choose another --data-dir."
    )


def _start_stores(services: ServiceManager, endpoint: Endpoint) -> None:
    folder = services.folder
    addresses = Addresses(
        database_url=os.environ.get("DATABASE_URL"),
        redis_url=os.environ.get("REDIS_URL"),
        embedded_redis=not os.environ.get("REDIS_URL") and find_redis() is not None,
        public_url=os.environ.get("HELDOUT_PUBLIC_URL") or endpoint.url,
    )
    folder.ensure_secret_key()
    with addresses.recorded_unless_failed(folder):
        if not addresses.database_url:
            services.start(Postgres(folder))
        if addresses.embedded_redis:
            services.start(Redis(folder))
        load_django(folder)
        if addresses.redis_url:
            check_broker()
        services.wait_until_ready()
        migrate()
        from console.services.storage import mark_storage

        mark_storage(folder)


def _open(services: ServiceManager, endpoint: Endpoint, lock: IO[str]) -> Stack:
    from console.services.access import sign_in_link, write_connection
    from teams.actions.teams import first_owner

    while True:
        try:
            owner = first_owner()
            link = sign_in_link(owner)
            return Stack(endpoint.url, write_connection(services.folder, endpoint.url, owner), link, services, lock)
        except OperationalError as error:
            # The servers outlast a restart of the database, and giving up here would stop them and the jobs.
            say(f"Waiting for the database ({str(error).splitlines()[0]}).")
            connection.close()
            time.sleep(DATABASE_WAIT_SECONDS)
            services.revive()


def _stop_jobs(services: ServiceManager, worker: Worker, interrupts: Interrupts) -> None:
    """The worker goes first, while its jobs can still save their state and report to the database."""
    process = services.children.pop(worker.name).process
    if process.poll() is not None:
        process = worker.start()  # Jobs outlive a worker, and only a worker can stop them.
    process.send_signal(worker.stop_signal)
    while process.poll() is None and not interrupts.repeated:
        services.revive(only=Postgres.name)
        time.sleep(TICK_SECONDS)
    process.send_signal(worker.hurry_signal)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(worker.stop_seconds)
    kill_group(process.pid)
    process.wait()


class RestartRequests:
    """Only the holder of the folder's lock may enter it."""

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder
        self.received = False
        # Before any part starts: after `start_again` the signal is ignored, and jobs would inherit that.
        signal.signal(RESTART_SIGNAL, self._receive)

    def __enter__(self) -> "RestartRequests":
        record = {**process_record(os.getpid()), "start": secrets.token_hex(8)}
        self.folder.write(READY_FILE, json.dumps(record))
        return self

    def __exit__(self, *_: object) -> None:
        (self.folder.path / READY_FILE).unlink(missing_ok=True)

    def _receive(self, *_: object) -> None:
        self.received = True


def start_again(*more_arguments: str) -> NoReturn:
    """As the same process, so that whatever watches it, such as systemd or a container, sees no exit."""
    # A handler would not outlast the exec, and a second request would then kill the process.
    signal.signal(RESTART_SIGNAL, signal.SIG_IGN)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], *more_arguments])


def restart(folder: DataFolder) -> None:
    """Returns once the console is ready again."""
    before = _record(folder)
    if not (before and _is_alive(before)):
        raise ServiceError(f"No `heldout up` is ready on {folder.path}; start one, or name its folder with --data-dir.")
    os.kill(before["pid"], RESTART_SIGNAL)
    while _record(folder) in (before, None):
        if not _is_alive(before):
            raise ServiceError(
                "The console did not start again; `heldout up` printed why. The next one takes over its jobs."
            )
        time.sleep(TICK_SECONDS)


def _record(folder: DataFolder) -> dict[str, Any] | None:
    return json.loads(folder.read(READY_FILE) or "null")


def _is_alive(record: dict[str, Any]) -> bool:
    try:
        return bool(recorded_process(record).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
