"""How a cluster job reaches the console. All that it may ask is about its own run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol
from urllib.parse import urlencode
from uuid import UUID

from heldout.errors import ApiError
from heldout.transport import BLOCK, Connection, FileBody, Transport, blocks, decoded
from teams.refusals import Conflict, Refused
from workers.supervisor.outputs import Readable

TIMEOUT_SECONDS = 60


class Upload(FileBody):
    """A body that is read as it is sent, once."""

    def __init__(self, source: Readable, size: int) -> None:
        self.read, self.size = source.read, size

    def __iter__(self) -> Iterator[bytes]:
        return iter(partial(self.read, BLOCK), b"")


class Console(Protocol):
    """It raises `Conflict` once the run is no longer this job's."""

    def call(self, operation: str, body: bytes | Upload = b"", **query: Any) -> Any:
        """The operations are the methods of `workers.clusters.reports.Reports`."""

    def download(self, key: str, consume: Callable[[Iterator[bytes]], None]) -> None: ...


class HttpConsole:
    """It never retries, since its callers do, for as long as they have time."""

    def __init__(self, url: str, run_id: UUID, token: str) -> None:
        self._transport = Transport(Connection(url.rstrip("/"), token), 0, TIMEOUT_SECONDS)
        self._run_id = run_id

    def call(self, operation: str, body: bytes | Upload = b"", **query: Any) -> Any:
        size = body.size if isinstance(body, Upload) else len(body)
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        with _as_refusals():
            return self._transport.send("POST", self._address(operation, **query), decoded, body, headers)

    def download(self, key: str, consume: Callable[[Iterator[bytes]], None]) -> None:
        with _as_refusals():
            self._transport.send("POST", self._address("file", key=key), lambda answer: consume(blocks(answer)), b"")

    def _address(self, operation: str, **query: Any) -> str:
        given = {name: value for name, value in query.items() if value is not None}
        return f"jobs/{self._run_id}/{operation}/?{urlencode(given)}"


@contextmanager
def _as_refusals() -> Iterator[None]:
    """Only the console's own answers count. A proxy's may be about anything."""
    try:
        yield
    except ApiError as error:
        if "errors" not in error.problem:
            raise
        refusal = (Conflict if error.status in (401, Conflict.status) else Refused)(str(error))
        refusal.status = error.status
        raise refusal from None
