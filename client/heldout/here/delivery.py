"""From a spool folder to the console. The wrapper and `heldout sync` both go through this."""

from __future__ import annotations

from itertools import count

from heldout.api import Client, Json
from heldout.here.abandoned import interrupted_starts
from heldout.here.feeds import EventFeed, FileFeed, LogFeed
from heldout.here.folder import SpoolFolder
from heldout.here.outputs import Outputs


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
