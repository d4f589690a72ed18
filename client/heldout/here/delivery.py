"""Delivers a spool folder to the console: for the wrapper, which is `heldout run --here`, and for `heldout sync`."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count

from heldout.api import Client, Json
from heldout.errors import HeldoutError
from heldout.here.feeds import EventFeed, FileFeed, LogFeed
from heldout.here.folder import SpoolFolder, try_lock
from heldout.here.job import marked
from heldout.here.monitoring import event_files
from heldout.here.outputs import Outputs, any_failed

# Locks do not reach other hosts on every file system, so there the age of the wrapper's heartbeat file decides.
STALE_SECONDS = 3600
VANISHED = "The job vanished without reporting how it ended."
STILL_OPEN = (
    "Everything else was sent, and the run is left open. Put that right and sync again, "
    "or end the run without those files: heldout sync --allow-missing"
)

SEND_SECONDS = 1
RETRY_SECONDS = 3
HEARTBEAT_SECONDS = 3
OUTPUT_SECONDS = 3


class Delivery:
    def __init__(self, folder: SpoolFolder) -> None:
        self.folder = folder
        self.outputs = Outputs(folder)
        self.run_id: str | None = None
        # A sentence for each output that could not be stored.
        self.left_out: list[str] = []
        name = folder.job["name"]
        self._log = LogFeed(folder.log, name, shared=folder.placement.ranks > 1)
        self.feeds = [EventFeed(folder.printed, name), FileFeed(folder.appended, name), self._log]

    def open(self, client: Client) -> str:
        """The id of the job's run, which is launched if it does not exist yet."""
        self.run_id = self.run_id or self.folder.read("run")
        if self.run_id is None:
            run_id = self._launch(client)["id"]
            self._log.announce(client, run_id)
            self.folder.write("run", run_id)
            self.run_id = run_id
        return self.run_id

    def send_some(self, client: Client, *, final: bool = False) -> bool:
        """One batch from each spool. Whether there was any."""
        moved = [feed.send(client, self.open(client), final=final) for feed in self.feeds]
        return any(moved)

    def complete(self, client: Client, ending: Json, *, allow_missing: bool) -> Json:
        """Sends all that is left, reports the ending and removes the spool. Returns the run."""
        run_id, place = self.open(client), self.folder.placement
        # Once the run has finished it takes nothing more, so a later `sync` would come too late for these.
        earlier = list(_interrupted_starts(self.folder, run_id))
        self.left_out = [sentence for folder in earlier for sentence in Delivery(folder)._hand_over(client, run_id)]
        self._send_the_rest(client)
        self.left_out += self.outputs.send_final(client, run_id, ending["outputs"])
        if any_failed(self.left_out) and not allow_missing:
            raise HeldoutError(" ".join([*self.left_out, STILL_OPEN]))
        if self.left_out:
            notes = "".join(f"\n[heldout] {sentence}" for sentence in self.left_out).encode(errors="replace") + b"\n"
            client.send(
                "POST", f"runs/{run_id}/log-text/", notes, "text/plain", spool=f"{self.folder.job['name']}/notes"
            )
        run = client.finish(run_id, **ending["finish"], rank=place.rank, ranks=place.ranks, restart=place.restart)
        for folder in (*earlier, self.folder):
            folder.remove()
        return run

    def _send_the_rest(self, client: Client) -> None:
        if not self.folder.read("ending"):
            # The wrapper died, and the job may have gone on writing.
            event_files(self.folder).read()
        while self.send_some(client, final=True):
            pass

    def _hand_over(self, client: Client, run_id: str) -> list[str]:
        self.run_id = run_id
        self._send_the_rest(client)
        return self.outputs.send_copies(client, run_id)

    def _launch(self, client: Client) -> Json:
        body, key = self.folder.job["body"], self.folder.placement.key
        if key is None:
            return client.launch(body, idempotency_key=self.folder.job["name"])
        # A job that is started again after its run has finished gets the next run in line, as do all its ranks.
        runs = (client.launch(body, idempotency_key=f"{key}-{generation}") for generation in count())
        return next(run for run in runs if run["status"] in ("running", "stopping", "lost") and not run["concluded_at"])


class Reporter:
    """Talks to the console while a job runs. No failure here ever reaches the job.

    Outputs have a thread of their own, so that a large checkpoint holds up neither events nor Stop.
    """

    def __init__(self, delivery: Delivery, client: Client | None, say: Callable[[str], None]) -> None:
        self.stop_requested = False
        self.problem: str | None = None
        self._delivery = delivery
        self._client = client
        self._say = say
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
                self._delivery.folder.heartbeat_file.touch()
                self.stop_requested |= bool(self._delivery.folder.read("stop"))
            try:
                pause = 0.2 if self._client and self._send_once(self._client) else SEND_SECONDS
            except (HeldoutError, OSError) as error:
                if self.problem is None:
                    self._say(f"{str(error).rstrip('.')}. The job goes on, and is spooled to disk.")
                self.problem, pause = str(error), RETRY_SECONDS

    def _send_once(self, client: Client) -> bool:
        run_id = self._delivery.open(client)
        if time.monotonic() >= self._next_heartbeat:
            self.stop_requested = client.heartbeat(run_id)["stop"]
            self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        moved = self._delivery.send_some(client)
        for feed in self._delivery.feeds:
            feed.discard_sent()
        if self.problem:
            self.problem = None
            self._say(f"The console answers again: {client.link(run_id)}")
        return moved

    def _keep_outputs(self) -> None:
        while self._client and not self._closing.wait(OUTPUT_SECONDS):
            self._delivery.outputs.watch()
            if self._delivery.run_id and not self.problem:
                # The other thread reports an outage, and the last delivery reports any file that is left out.
                with suppress(HeldoutError, OSError):
                    self._delivery.outputs.send_settled(self._client, self._delivery.run_id, withdraw=True)


def ending_of(folder: SpoolFolder) -> Json | None:
    """None while the job runs, or its wrapper is still delivering."""
    lock = try_lock(folder.heartbeat_file)
    if lock is None:
        return None
    lock.close()
    if ending := folder.read("ending"):
        return ending
    if _may_be_running(folder):
        return None
    return {"finish": {"status": "interrupted", "reason": VANISHED}, "outputs": Outputs(folder).salvage()}


def _interrupted_starts(folder: SpoolFolder, run_id: str) -> Iterator[SpoolFolder]:
    """The spools that earlier starts of the same job and rank have left beside this one."""
    paths = sorted(job.parent for job in folder.path.parent.glob("*/job.json")) if folder.placement.key else []
    for earlier in (SpoolFolder(path) for path in paths if path.name < folder.path.name):
        # A damaged neighbour is for `sync` to report.
        with suppress(HeldoutError, OSError):
            if earlier.read("run") in (None, run_id) and _is_restarted_as(earlier, folder):
                yield earlier


def _is_restarted_as(earlier: SpoolFolder, later: SpoolFolder) -> bool:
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
    return time.time() - folder.heartbeat_file.stat().st_mtime < STALE_SECONDS
