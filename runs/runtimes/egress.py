"""A sandbox's only way out: an HTTP proxy that serves public addresses, and the hosts that the operator has opened."""

import base64
import ipaddress
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from runs.runtimes.folder import Assignment

MAX_CONNECTIONS = 256
MAX_HEAD_BYTES = 64 * 1024
CONNECT_SECONDS = 30
# They tell a job which hosts the sandboxes that it opens may, and may never, reach.
OPEN_VARIABLE, CLOSED_VARIABLE = "HELDOUT_SANDBOX_HOSTS", "HELDOUT_CLOSED_HOSTS"
_HOP_HEADERS = (b"connection:", b"proxy-")


class _Closed(Exception):
    """The sandbox may not reach that host."""


def proxy_variables(port: int) -> dict[str, str]:
    return dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), f"http://127.0.0.1:{port}")


@contextmanager
def local_proxy(assignment: Assignment) -> Iterator[dict[str, str]]:
    """The same proxy for a program outside the sandbox. Yields the variables that point at it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = Proxy(assignment.open_hosts, assignment.closed_hosts)
        threading.Thread(target=proxy.serve, args=[listener], daemon=True).start()
        yield proxy_variables(listener.getsockname()[1])
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


def hosts_variables(assignment: Assignment) -> dict[str, str]:
    return {OPEN_VARIABLE: ",".join(assignment.open_hosts), CLOSED_VARIABLE: ",".join(assignment.closed_hosts)}


def operators_proxy() -> "Proxy":
    """The proxy for a sandbox that a job, or a command, opens itself."""
    opened, closed = (os.environ.get(name, "").replace(",", " ").split() for name in (OPEN_VARIABLE, CLOSED_VARIABLE))
    return Proxy(opened, closed)


class Proxy:
    def __init__(self, open_hosts: Sequence[str], closed_hosts: Sequence[str]) -> None:
        self._open = open_hosts
        self._closed = [urlsplit(f"//{host}") for host in closed_hosts]
        # A task may narrow what its sandbox reaches.
        self.is_declared: Callable[[str], bool] = lambda host: True
        self._places = threading.Semaphore(MAX_CONNECTIONS)

    def serve(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while client := listener.accept()[0]:
                self._places.acquire()
                threading.Thread(target=self._answer, args=[client], daemon=True).start()

    def _answer(self, client: socket.socket) -> None:
        with client, suppress(OSError):
            try:
                server = self._forward(client)
            except _Closed as refusal:
                _refuse(client, f"403 A sandbox may not reach {refusal}; see HELDOUT_SANDBOX_HOSTS")
            except (OSError, ValueError):
                _refuse(client, "502 The host could not be reached")
            else:
                _relay(client, server)
        self._places.release()

    def _forward(self, client: socket.socket) -> socket.socket:
        (request, *headers), body = _read_head(client)
        method, target, version = request.decode("ascii").split()
        tunnel = method == "CONNECT"
        url = urlsplit(f"//{target}" if tunnel else target)
        host, port = url.hostname or "", url.port or 80
        if not self.is_declared(host):
            raise _Closed(f"{host}, which its task does not declare")
        upstream = None if proxy_bypass(host) else getproxies().get("https" if tunnel else "http")
        addresses = self._allowed_addresses(host, port, must_resolve=not upstream)
        headers = [header for header in headers if not header.lower().startswith(_HOP_HEADERS)]
        headers += [] if tunnel else [b"Connection: close"]
        if upstream:
            via = urlsplit(upstream if "//" in upstream else f"//{upstream}")
            server = _connect([via.hostname or ""], via.port or 80)
            server.sendall(b"\r\n".join([request, *headers, *_credentials(via), b"", body]))
        elif tunnel:
            server = _connect(addresses, port)
            client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
            server.sendall(body)
        else:
            server = _connect(addresses, port)
            path = url._replace(scheme="", netloc="").geturl() or "/"
            server.sendall(b"\r\n".join([f"{method} {path} {version}".encode(), *headers, b"", body]))
        return server

    def _allowed_addresses(self, host: str, port: int, *, must_resolve: bool) -> list[str]:
        """The connection goes to the addresses judged here, so a name cannot change its answer in between."""
        addresses = _resolve(host)
        if must_resolve and not addresses:
            raise OSError
        is_open = host in self._open or f"{host}:{port}" in self._open
        if not is_open and not all(ipaddress.ip_address(address).is_global for address in addresses):
            raise _Closed(f"{host}:{port}")
        if any(each.port == port and set(_resolve(each.hostname or "")) & set(addresses) for each in self._closed):
            raise _Closed(f"{host}:{port}")
        return addresses


def _resolve(host: str) -> list[str]:
    try:
        found = [ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    except OSError:
        return []
    return [str(getattr(address, "ipv4_mapped", None) or address) for address in found]


def _connect(addresses: list[str], port: int) -> socket.socket:
    for address in addresses:
        with suppress(OSError):
            server = socket.create_connection((address, port), CONNECT_SECONDS)
            server.settimeout(None)
            return server
    raise OSError


def _read_head(client: socket.socket) -> tuple[list[bytes], bytes]:
    data = b""
    while b"\r\n\r\n" not in data:
        if len(data) > MAX_HEAD_BYTES or not (chunk := client.recv(MAX_HEAD_BYTES)):
            raise ValueError
        data += chunk
    head, _, body = data.partition(b"\r\n\r\n")
    return head.split(b"\r\n"), body


def _credentials(proxy: SplitResult) -> list[bytes]:
    pair = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return [b"Proxy-Authorization: Basic " + base64.b64encode(pair)] if proxy.username else []


def _refuse(client: socket.socket, status: str) -> None:
    client.sendall(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{status[4:]}.\n".encode())


def _relay(client: socket.socket, server: socket.socket) -> None:
    with server:
        sending = threading.Thread(target=_copy, args=[client, server], daemon=True)
        sending.start()
        _copy(server, client)
        sending.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while chunk := source.recv(1024 * 1024):
            target.sendall(chunk)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
