"""Sends a spool's bytes. The console keeps each spool's position, so any process may send any part again."""

from __future__ import annotations

from abc import ABC, abstractmethod

from heldout.api import BATCH_BYTES, BATCH_EVENTS, JSON_LINES, Client
from heldout.capture.lines import EventBuffer
from heldout.capture.log import Spool
from heldout.errors import ApiError
from heldout.protocol import REMEMBERED_BYTES, REWRITTEN


class Feed(ABC):
    def __init__(self, spool: Spool, job_name: str) -> None:
        self._spool = spool
        self._name = f"{job_name}/{spool.path.name}"
        self._position = 0

    def send(self, client: Client, run_id: str, *, final: bool) -> bool:
        """One request at most. Whether the position moved. Until `final`, an unfinished line waits."""
        start = max(self._position, self._spool.size() - self._spool.backlog())
        data = self._read(start)
        self._position = self._send(client, run_id, start, data, final) if data else start
        return self._position > start

    def discard_sent(self) -> None:
        self._spool.discard_before(self._position)

    def _read(self, start: int) -> bytes:
        data = b""
        while block := self._spool.read(start + len(data), BATCH_BYTES - len(data)):
            data += block
        return data

    @abstractmethod
    def _send(self, client: Client, run_id: str, start: int, data: bytes, final: bool) -> int:
        """Returns the new position."""


class LogFeed(Feed):
    def __init__(self, spool: Spool, job_name: str, *, shared: bool) -> None:
        super().__init__(spool, job_name)
        self._shared = shared

    def announce(self, client: Client, run_id: str) -> None:
        """So that the console can tell a job that prints nothing from one whose log nobody sends."""
        try:
            client.send("POST", f"runs/{run_id}/log-text/", b"", "text/plain", spool=self._name)
        except ApiError as error:
            # A copy of this spool has been delivered, and has ended the run.
            if error.status != 409:
                raise

    def _send(self, client: Client, run_id: str, start: int, data: bytes, final: bool) -> int:
        full = len(data) == BATCH_BYTES
        if self._shared and (full or not final):
            # Another rank's text may come next, and should not land in the middle of a line.
            data = data[: data.rfind(b"\n") + 1] or (data if full else b"")
        if not data:
            return start
        where = {"spool": self._name, "offset": start, "more": full or not final}
        return client.send("POST", f"runs/{run_id}/log-text/", data, "text/plain", **where)["position"]


class EventFeed(Feed):
    def _send(self, client: Client, run_id: str, start: int, data: bytes, final: bool) -> int:
        *lines, rest = data.split(b"\n", BATCH_EVENTS)
        if lines:
            data, offset = data[: len(data) - len(rest)], start
        else:
            data, end = self._one_line(start, final)
            # A very long line has been shortened. It ends where the whole one does, so the position is right.
            offset = max(end - len(data), start)
        if not data:
            return start
        where = {"spool": self._name, "offset": offset}
        return client.send("POST", f"runs/{run_id}/events/", data, JSON_LINES, **where)["position"]

    def _one_line(self, start: int, final: bool) -> tuple[bytes, int]:
        line, end, newline = EventBuffer(), start, b""
        while not newline and (block := self._spool.read(end, BATCH_BYTES)):
            piece, newline, _ = block.partition(b"\n")
            line.add(piece)
            end += len(piece) + len(newline)
        return (line.line() + newline if newline or final else b""), end


class FileFeed(EventFeed):
    """For the spool that the job writes itself, and may overwrite instead of appending to it."""

    _tail = b""

    def send(self, client: Client, run_id: str, *, final: bool) -> bool:
        if self._end_of_sent() != self._tail:
            client.send("POST", f"runs/{run_id}/events/", REWRITTEN, JSON_LINES, spool=f"{self._name}/lost")
        moved = super().send(client, run_id, final=final)
        self._tail = self._end_of_sent()
        return moved

    def _end_of_sent(self) -> bytes:
        size = min(self._position, REMEMBERED_BYTES)
        return self._spool.read(self._position - size, size)
