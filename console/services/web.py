"""The web server: gunicorn with threads, since requests mostly wait, and WhiteNoise for static files."""

import errno
import http.client
import ipaddress
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass

from console.services.errors import ServiceError
from console.services.folder import DataFolder
from console.services.service import Service

THREADS = 16
MOST_PROCESSES = 4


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
