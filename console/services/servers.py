"""The services of `heldout up` other than Postgres: Redis, the web server, the worker and the reconciler."""

import errno
import http.client
import ipaddress
import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from typing import IO

import redis
from django.conf import settings
from kombu import Connection
from kombu.exceptions import OperationalError

from console.services.folder import DataFolder, ServiceError, try_lock
from console.services.service import Service

THREADS = 16
MOST_PROCESSES = 4

PYTHON_MODULE = [sys.executable, "-P", "-m"]  # -P: a `workers` or `runs` in the current folder is not ours.


def find_redis() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


class Redis(Service):
    """Redis or Valkey. It saves nothing, since it carries only wake-ups, which the reconciler sends again."""

    name = "redis"
    title = "Redis"

    def start(self) -> subprocess.Popen[bytes]:
        sockets = self.folder.prepare_sockets()
        options = ["--port", "0", "--unixsocket", str(sockets / "redis"), "--unixsocketperm", "600", "--save", ""]
        # It holds a few wake-ups, and has no need to tidy up ten times a second.
        return self.spawn([find_redis() or "redis-server", *options, "--hz", "2"], cwd=sockets)

    def is_ready(self) -> bool:
        try:
            with redis.Redis.from_url(f"unix://{self.folder.sockets}/redis", socket_timeout=3) as client:
                return bool(client.ping())
        except redis.RedisError:
            return False


def check_broker() -> None:
    try:
        with Connection(
            settings.CELERY_BROKER_URL, transport_options=settings.CELERY_BROKER_TRANSPORT_OPTIONS
        ) as broker:
            broker.ensure_connection(max_retries=0)
    except (OperationalError, redis.RedisError, KeyError, ValueError) as error:
        cause = str(error).strip("'.")
        raise ServiceError(f"Cannot reach Redis ({cause}); check REDIS_URL and that it is up.") from None


@dataclass(frozen=True)
class Endpoint:
    ip: str
    port: int

    @classmethod
    def free(cls, host: str, port: int) -> "Endpoint":
        """Checked by listening on it for a moment. Port 0 takes any."""
        try:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
                probe.listen()
                return cls(*probe.getsockname()[:2])
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                raise ServiceError(f"Port {port} is already in use on {host}; choose another with --port.") from None
            cause = getattr(error, "strerror", "not a host name").lower()
            raise ServiceError(f"Cannot listen on {host} port {port} ({cause}); check --host and --port.") from None

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    @property
    def local(self) -> "Endpoint":
        """How this machine reaches it."""
        return Endpoint({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.ip, self.ip), self.port)

    @property
    def host(self) -> str:
        return f"[{self.ip}]" if ":" in self.ip else self.ip

    @property
    def url(self) -> str:
        return f"http://{self.local.host}:{self.port}"


class Web(Service):
    """Gunicorn with threads, since requests mostly wait."""

    name = "web"
    title = "The web server"

    def __init__(self, folder: DataFolder, endpoint: Endpoint) -> None:
        super().__init__(folder)
        self.endpoint = endpoint

    def start(self) -> subprocess.Popen[bytes]:
        options = [
            f"--bind={self.endpoint.host}:{self.endpoint.port}",
            f"--workers={os.environ.get('HELDOUT_WEB_PROCESSES') or min(MOST_PROCESSES, os.cpu_count() or 1)}",
            f"--threads={THREADS}",
            "--worker-class=gthread",
            "--preload",
            # Training may take every core, and a slow web process is not a dead one.
            "--timeout=120",
            "--graceful-timeout=3",
            # The default of 2 seconds closes a connection just as a client that polls at that rate uses it again.
            "--keep-alive=75",
            "--limit-request-line=8190",
            "--no-control-socket",
        ]
        return self.spawn(
            [sys.executable, "-m", "gunicorn", *options, "console.wsgi"],
            cwd=self.folder.path,
            env={**os.environ, "HELDOUT_ALLOWED_HOSTS": self._allowed_hosts(), **self._shared_counters()},
        )

    def is_ready(self) -> bool:
        try:
            with closing(http.client.HTTPConnection(self.endpoint.local.ip, self.endpoint.port, timeout=10)) as server:
                server.request("HEAD", "/")
                server.getresponse()
        except (OSError, http.client.HTTPException):
            return False
        return True

    def _shared_counters(self) -> dict[str, str]:
        """Any one web process answers a scrape, so all count their requests in one folder."""
        if not os.environ.get("HELDOUT_METRICS_TOKEN"):
            return {}
        counters = self.folder.path / "counters"
        shutil.rmtree(counters, ignore_errors=True)
        counters.mkdir(mode=0o700, exist_ok=True)
        return {"PROMETHEUS_MULTIPROC_DIR": str(counters)}

    def _allowed_hosts(self) -> str:
        named = os.environ.get("HELDOUT_ALLOWED_HOSTS", "")
        # Someone who opens the console to a network without naming it may reach it by any name.
        if not (self.endpoint.is_loopback or named or os.environ.get("HELDOUT_PUBLIC_URL")):
            return "*"
        return f"{named},{self.endpoint.local.host}"


@dataclass(frozen=True)
class WorkerOptions:
    price_per_hour: Decimal
    slots: int | None

    def command(self, name: str) -> list[str]:
        slots = ["--slots", str(self.slots)] if self.slots else []
        return [*PYTHON_MODULE, "workers", "--name", name, "--price-per-hour", str(self.price_per_hour), *slots]


def _worker_name(folder: DataFolder, number: int) -> str:
    """Number 1 is for `heldout up`. The name is kept, since a host's own name may change, or not be unique."""
    file = f"identities/{number}"
    (folder.path / file).parent.mkdir(exist_ok=True)
    if (name := folder.read(file)) is None:
        name = f"{socket.gethostname().partition('.')[0]}-{secrets.token_hex(3)}"
        folder.write(file, name)
    return name


def claim_worker_name(folder: DataFolder) -> tuple[str, IO[str]]:
    """The first name that no running worker has, and the lock that keeps it."""
    (folder.path / "identities").mkdir(exist_ok=True)
    locks = ((number, try_lock(folder.path / "identities" / f"{number}.lock")) for number in itertools.count(2))
    return next((_worker_name(folder, number), lock) for number, lock in locks if lock)


class Worker(Service):
    name = "worker"
    title = "The worker"
    hurry_signal = signal.SIGQUIT  # Kills its jobs, where SIGTERM gives them their grace period.

    def __init__(self, folder: DataFolder, offer: WorkerOptions) -> None:
        super().__init__(folder)
        self.offer = offer
        self.identity = _worker_name(folder, 1)

    def start(self) -> subprocess.Popen[bytes]:
        # It inherits the mask. A worker that died of a request to stop while loading would leave its jobs running.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [self.stop_signal, self.hurry_signal])
        try:
            return self.spawn(self.offer.command(self.identity))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def is_ready(self) -> bool:
        from runs.queries.workers import online_workers

        return any(worker.name == self.identity for worker in online_workers())


class Reconciler(Service):
    """For a console with no worker, which would otherwise do the periodic work."""

    name = "reconciler"
    title = "The reconciler"

    def start(self) -> subprocess.Popen[bytes]:
        return self.spawn([*PYTHON_MODULE, "workers.reconciler"])

    def is_ready(self) -> bool:
        return True
