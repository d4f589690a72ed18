"""Finds the console, and speaks HTTP to it with retries. The token goes to its origin and nowhere else."""

from __future__ import annotations

import json
import os
import random
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit
from urllib.request import HTTPHandler, HTTPRedirectHandler, HTTPSHandler, ProxyHandler, Request, build_opener

from heldout.errors import ApiError, FileChangedError, HeldoutError, UnreachableError

T = TypeVar("T")
RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
LOOPBACK = ("localhost", "127.0.0.1", "::1")
BLOCK = 1024 * 1024
# The console answers a file once it has stored or imported it. The wait grows by one timeout for this many bytes.
BYTES_PER_TIMEOUT = 4 * 1024 * 1024
MOST_TIMEOUTS = 72
KEEPALIVE_SECONDS = 60
# Its own generator, so that a retry never moves the random stream of a seeded script.
_JITTER = random.SystemRandom()


class NotConfiguredError(HeldoutError):
    """Neither the environment nor a connection file names a console."""


@dataclass(frozen=True)
class Connection:
    url: str
    token: str = field(repr=False)


def data_dir() -> Path:
    return Path(os.environ.get("HELDOUT_DATA_DIR") or "~/.heldout").expanduser()


def find_connection(url: str | None = None, token: str | None = None) -> Connection:
    """The arguments, else HELDOUT_URL and HELDOUT_TOKEN, else the file that `heldout up` wrote."""
    url, token = url or os.environ.get("HELDOUT_URL"), token or os.environ.get("HELDOUT_TOKEN")
    if url and token:
        return _checked_connection(url, token)
    path = data_dir() / "connection.json"
    if not path.exists():
        missing = " and ".join(name for name, value in (("HELDOUT_URL", url), ("HELDOUT_TOKEN", token)) if not value)
        raise NotConfiguredError(f"No console is configured: set {missing}, or start `heldout up` to write {path}.")
    saved = _read_connection(path)
    if url and _base_url(url) != saved.url:
        raise HeldoutError(f"Set HELDOUT_TOKEN for {url}. The token in {path} is for {saved.url}, and goes only there.")
    return _checked_connection(saved.url, token or saved.token)


def _read_connection(path: Path) -> Connection:
    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise HeldoutError(f"Cannot read {path}: {error}") from None
    if not (isinstance(saved, dict) and isinstance(saved.get("url"), str) and isinstance(saved.get("token"), str)):
        raise HeldoutError(f'{path} must hold {{"url": "...", "token": "..."}}.')
    return _checked_connection(saved["url"], saved["token"])


def _checked_connection(url: str, token: str) -> Connection:
    if not re.fullmatch(r"[!-~]+", token.strip()):
        raise HeldoutError("The API token holds a space or a character outside ASCII. Copy it again.")
    return Connection(_base_url(url), token.strip())


def _base_url(url: str) -> str:
    base = url.strip().rstrip("/").removesuffix("/api/v1")
    try:
        parts = urlsplit(base)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", base):
        raise HeldoutError(f"The console's address must look like http://127.0.0.1:8000; got {url!r}.")
    return base


class Transport:
    def __init__(self, connection: Connection, retry_seconds: float, timeout: float) -> None:
        self._connection = connection
        self._retry_seconds = retry_seconds
        self._timeout = timeout
        # A proxy from the environment cannot reach this machine's loopback, and would see the token.
        proxies = ProxyHandler({} if urlsplit(connection.url).hostname in LOOPBACK else None)
        self._opener = build_opener(proxies, _Http(), _Https(), _Redirects(self._authorise))

    def send(
        self,
        method: str,
        path: str,
        read: Callable[[HTTPResponse], T],
        body: bytes | FileBody | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """`read` takes the response in. A retry calls it again, so a broken download is retried too."""
        url = urljoin(self._connection.url + "/api/v1/", path)
        deadline, pause = time.monotonic() + self._retry_seconds, 0.25
        while True:
            try:
                return self._send_once(Request(url, body, dict(headers or {}), method=method), read)
            except _TransientError as error:
                wait = max(error.retry_after, pause * _JITTER.uniform(0.5, 1))
                if time.monotonic() + wait > deadline:
                    raise UnreachableError(f"Cannot reach the console at {self._connection.url}: {error}") from None
            time.sleep(wait)
            pause = min(pause * 2, 5)

    def _send_once(self, request: Request, read: Callable[[HTTPResponse], T]) -> T:
        self._authorise(request)
        try:
            response = self._opener.open(request, timeout=self._timeout)
        except HTTPError as error:
            raise _refusal(error) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise HeldoutError(f"The console's certificate is not trusted: {cause.verify_message}.") from None
            raise _TransientError(str(cause)) from None
        with response:
            return read(response)

    def _authorise(self, request: Request) -> None:
        if _origin(request.full_url) == _origin(self._connection.url):
            request.add_unredirected_header("Authorization", f"Bearer {self._connection.token}")


class FileBody:
    """The first `size` bytes of an open file, which can be sent any number of times."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self.size = size

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        left, before = self.size, os.fstat(self._file.fileno())
        while left:
            block = self._file.read(min(left, BLOCK))
            if not block:
                raise FileChangedError("The file became shorter while it was being sent.")
            left -= len(block)
            now = os.fstat(self._file.fileno())
            # One that has only grown, as a log does, still begins with these bytes.
            if now.st_mtime_ns != before.st_mtime_ns and now.st_size <= before.st_size:
                raise FileChangedError("The file was overwritten while it was being sent.")
            yield block


def blocks(response: HTTPResponse) -> Iterator[bytes]:
    """The body, piece by piece. One that breaks off is a reason to retry."""
    try:
        while block := response.read(BLOCK):
            yield block
    except (OSError, HTTPException) as error:
        raise _TransientError(f"the answer broke off ({error})") from None
    if response.length:
        raise _TransientError("the answer broke off")


def decoded(response: HTTPResponse) -> Any:
    body = b"".join(blocks(response))
    try:
        return json.loads(body) if body else None
    except ValueError:
        raise HeldoutError(f"{response.url} did not answer with JSON. Is it a Heldout console?") from None


class _TransientError(Exception):
    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class _HttpConnection(HTTPConnection):
    def request(self, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any) -> None:
        # A console that refuses a large body hangs up without reading it, and its answer says why.
        with suppress(BrokenPipeError, ConnectionResetError):
            super().request(method, url, body, *args, **kwargs)
            if isinstance(body, FileBody) and self.timeout:
                self.sock.settimeout(self.timeout * min(1 + body.size // BYTES_PER_TIMEOUT, MOST_TIMEOUTS))
                _keep_alive(self.sock)


class _HttpsConnection(_HttpConnection, HTTPSConnection):
    pass


class _Http(HTTPHandler):
    def http_open(self, req: Request) -> HTTPResponse:
        return self.do_open(_HttpConnection, req)


class _Https(HTTPSHandler):
    def https_open(self, req: Request) -> HTTPResponse:
        return self.do_open(_HttpsConnection, req)


class _Redirects(HTTPRedirectHandler):
    def __init__(self, authorise: Callable[[Request], None]) -> None:
        self._authorise = authorise

    def redirect_request(self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Request:
        # urllib would repeat a POST as a GET, which would look like success.
        if req.get_method() != "GET" or urlsplit(newurl).scheme not in ("http", "https"):
            fp.close()
            raise HeldoutError(f"The console redirects to {newurl}. Set HELDOUT_URL to its final address.")
        request = Request(newurl, headers=req.headers)
        self._authorise(request)
        return request


def _keep_alive(sock: socket.socket) -> None:
    """In a long silence, a firewall would forget the connection, and nothing would show that the host had gone."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # The second is macOS's name for it.
        if idle := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
            sock.setsockopt(socket.IPPROTO_TCP, idle, KEEPALIVE_SECONDS)


def _refusal(error: HTTPError) -> Exception:
    with error:
        try:
            problem = json.loads(error.read(BLOCK))
        except (OSError, HTTPException, ValueError):
            problem = None
    refusal = ApiError(error.code, problem if isinstance(problem, dict) else {})
    if error.code not in RETRIED_STATUSES:
        return refusal
    retry_after = error.headers.get("Retry-After", "")
    return _TransientError(str(refusal), int(retry_after) if retry_after.isdecimal() else 0)


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
