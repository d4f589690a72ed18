"""Talks to the console while a job runs. No failure here ever reaches the job."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from heldout.api import Client
from heldout.errors import HeldoutError
from heldout.here.delivery import Delivery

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
