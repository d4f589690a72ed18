from __future__ import annotations

import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count

from heldout.api import BATCH_BYTES, BATCH_EVENTS, JSON_LINES, Client, Json
from heldout.capture.lines import EventBuffer
from heldout.capture.log import Spool
from heldout.errors import HeldoutError
from heldout.here.folder import SpoolFolder, try_lock
from heldout.here.job import marked
from heldout.here.outputs import Outputs
from heldout.protocol import REMEMBERED_BYTES, REWRITTEN

# MERGED abandoned.py: Tells a job that still runs from one whose wrapper is gone.
# Locks do not reach other hosts on every file system, so there the wrapper's pulse decides.
STALE_SECONDS = 3600
VANISHED = "The job vanished without reporting how it ended."


def ending_of(folder: SpoolFolder) -> Json | None:
    """None while the job runs, or its wrapper is still delivering."""
    lock = try_lock(folder.pulse)
    if lock is None:
        return None
    lock.close()
    if ending := folder.read("ending"):
        return ending
    if _may_be_running(folder):
        return None
    return {"finish": {"status": "interrupted", "reason": VANISHED}, "outputs": Outputs(folder).salvage()}


def interrupted_starts(folder: SpoolFolder, run_id: str) -> Iterator[SpoolFolder]:
    """The spools that earlier starts of the same job and rank have left beside this one."""
    paths = sorted(job.parent for job in folder.path.parent.glob("*/job.json")) if folder.placement.key else []
    for earlier in (SpoolFolder(path) for path in paths if path.name < folder.path.name):
        # A damaged neighbour is for `sync` to report.
        with suppress(HeldoutError, OSError):
            if earlier.read("run") in (None, run_id) and _is_carried_on(earlier, folder):
                yield earlier


def _is_carried_on(earlier: SpoolFolder, later: SpoolFolder) -> bool:
    then, now = earlier.placement, later.placement
    if (then.key, then.rank) != (now.key, now.rank):
        return False
    if ending := ending_of(earlier):
        return ending["finish"]["status"] == "interrupted"
    # Its node may have failed a moment ago, but a scheduler restarts only what is gone.
    return then.restart < now.restart


def _may_be_running(folder: SpoolFolder) -> bool:
    if folder.job["host"] == socket.gethostname():
        return bool(marked(folder.job["name"]))
    return time.time() - folder.pulse.stat().st_mtime < STALE_SECONDS


# MERGED feeds.py: Sends a spool on. The console keeps each spool's position, so any process may send any part of it
# MERGED again.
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


# MERGED delivery.py: From a spool folder to the console. The wrapper and `heldout sync` both go through this.
class Delivery:
    def __init__(self, folder: SpoolFolder) -> None:
        self.folder = folder
        self.outputs = Outputs(folder)
        self.run_id: str | None = None
        # A sentence for each output that could not be stored.
        self.left_out: list[str] = []
        name = folder.job["name"]
        log = LogFeed(folder.log, name, shared=folder.placement.ranks > 1)
        self.feeds = [EventFeed(folder.printed, name), FileFeed(folder.appended, name), log]

    def open(self, client: Client) -> str:
        """The id of the job's run, which is launched if it does not exist yet."""
        self.run_id = self.run_id or self.folder.read("run")
        if self.run_id is None:
            run_id = self._launch(client)["id"]
            self.folder.write("run", run_id)
            self.run_id = run_id
        return self.run_id

    def send_some(self, client: Client, *, final: bool = False) -> bool:
        """One batch from each spool. Whether there was any."""
        moved = [feed.send(client, self.open(client), final=final) for feed in self.feeds]
        return any(moved)

    def complete(self, client: Client, ending: Json) -> Json:
        """Send all that is left, report the ending and remove the spool. Returns the run."""
        run_id, place = self.open(client), self.folder.placement
        # Once the run has finished it takes nothing more, so a later `sync` would come too late for these.
        for earlier in interrupted_starts(self.folder, run_id):
            Delivery(earlier)._hand_over(client, run_id)
        self._send_the_rest(client)
        self.left_out = self.outputs.send_final(client, run_id, ending["outputs"])
        if self.left_out:
            notes = "".join(f"\n[heldout] {sentence}" for sentence in self.left_out).encode(errors="replace") + b"\n"
            client.send(
                "POST", f"runs/{run_id}/log-text/", notes, "text/plain", spool=f"{self.folder.job['name']}/notes"
            )
        run = client.finish(run_id, **ending["finish"], rank=place.rank, ranks=place.ranks, restart=place.restart)
        self.folder.remove()
        return run

    def _send_the_rest(self, client: Client) -> None:
        while self.send_some(client, final=True):
            pass

    def _hand_over(self, client: Client, run_id: str) -> None:
        self.run_id = run_id
        self._send_the_rest(client)
        self.outputs.send_copies(client, run_id)
        self.folder.remove()

    def _launch(self, client: Client) -> Json:
        body, key = self.folder.job["body"], self.folder.placement.key
        if key is None:
            return client.launch(body, idempotency_key=self.folder.job["name"])
        # A job that is started again after its run has finished gets the next run in line, as do all its ranks.
        runs = (client.launch(body, idempotency_key=f"{key}-{generation}") for generation in count())
        return next(run for run in runs if run["status"] in ("running", "stopping", "lost") and not run["concluded_at"])


# MERGED reporter.py: Talks to the console while a job runs. No failure here ever reaches the job.
SEND_SECONDS = 1
RETRY_SECONDS = 3
HEARTBEAT_SECONDS = 3
OUTPUT_SECONDS = 3


class Reporter:
    """Outputs have a thread of their own, so that a large checkpoint holds up neither events nor Stop."""

    def __init__(self, delivery: Delivery, client: Client | None, tell: Callable[[str], None]) -> None:
        self.stop_requested = False
        self.trouble: str | None = None
        self._delivery = delivery
        self._client = client
        self._tell = tell
        self._next_heartbeat = 0.0
        self._closing = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._report, self._keep_outputs)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()

    def _report(self) -> None:
        pause = 0.0
        while not self._closing.wait(pause):
            with suppress(OSError):
                self._delivery.folder.pulse.touch()
                self.stop_requested |= bool(self._delivery.folder.read("stop"))
            try:
                pause = 0.2 if self._client and self._round(self._client) else SEND_SECONDS
            except (HeldoutError, OSError) as error:
                if self.trouble is None:
                    self._tell(f"{str(error).rstrip('.')}. The job goes on, and is spooled to disk.")
                self.trouble, pause = str(error), RETRY_SECONDS

    def _round(self, client: Client) -> bool:
        run_id = self._delivery.open(client)
        if time.monotonic() >= self._next_heartbeat:
            self.stop_requested = client.heartbeat(run_id)["stop"]
            self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        moved = self._delivery.send_some(client)
        for feed in self._delivery.feeds:
            feed.discard_sent()
        if self.trouble:
            self.trouble = None
            self._tell(f"The console answers again: {client.link(run_id)}")
        return moved

    def _keep_outputs(self) -> None:
        while self._client and not self._closing.wait(OUTPUT_SECONDS):
            self._delivery.outputs.watch()
            if self._delivery.run_id and not self.trouble:
                # The other thread tells of an outage, and the last delivery of any file that is left out.
                with suppress(HeldoutError, OSError):
                    self._delivery.outputs.send_settled(self._client, self._delivery.run_id, withdraw=True)
