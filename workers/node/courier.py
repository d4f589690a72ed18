"""Carries a cluster job's orders, files and reports between its folder and the console, as a supervisor would.

It runs on node 0, or in the worker where nodes cannot reach the console. Any step can be repeated, by any process.
"""

import shutil
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, cast

from heldout.api import Client
from heldout.capture.log import Log
from heldout.here.feeds import EventFeed, Feed, LogFeed
from runs.protocol.vocabulary import LIMIT_REASONS, StopReason
from runs.runtimes.capture import EventsFile, tensorboard_files
from runs.runtimes.clusters.exchange import Briefing, JobFolder, JobOrders, Remains, Ticket
from runs.runtimes.clusters.scheduler import NEVER_BRIEFED
from runs.runtimes.folder import Ending, JobError
from runs.runtimes.masking import Masker
from teams.refusals import Conflict, Refused
from workers.made_files import keep_only, made_files
from workers.node.console import Console, Upload
from workers.staging import stage
from workers.supervisor.outputs import NOT_DECLARED, FileFacts, OpenElsewhere, Outputs, Readable

ORDERS_SECONDS = 3
# After the grace period, a node that has still not left is taken to be dead.
SILENCE_SECONDS = 15
TAKEN_AWAY = "The console no longer takes this job's reports, so it was killed."
NO_ORDERS = (
    "Its job's orders can no longer be read, as when the console's secret key has changed. "
    "The files that it made are kept on the cluster."
)


class Courier:
    """`report` and `move_files` are each called over and over, on a thread of their own. `finish` comes after both."""

    def __init__(self, ticket: Ticket, token: str, job_id: str, console: Console) -> None:
        self.folder = JobFolder(ticket, token)
        self._job_id = job_id
        self._is_seen = ticket.worker_sees_folder
        self._console = console
        self._run_id = str(ticket.run_id)
        self._orders = self.folder.orders()
        self._ordering = threading.Lock()
        self._orders_due = 0.0
        self.has_finished = self._has_provenance = self._has_noted = False
        self._troubled_at: float | None = None
        self._outputs: Outputs | None = None
        self._feeds: list[Feed] = [
            feed
            for node in self.folder.nodes
            for feed in (EventFeed(node.events, node.root.name), LogFeed(node.log, node.root.name, shared=True))
        ]
        if ticket.nodes == 1:
            # No other node's text can land in the middle of a line, so a progress bar need not wait for its end.
            self._feeds[1] = LogFeed(self.folder.lead.log, self.folder.lead.root.name, shared=False)

    def report(self) -> bool:
        """Whether there was anything to send."""
        try:
            if self._orders is None and not self._brief():
                return False
            if time.monotonic() >= self._orders_due:
                self._order(stop=self._console.call("orders", stopping=self.folder.lead.stop_reason())["stop"])
                self._orders_due = time.monotonic() + ORDERS_SECONDS
            return self._send(final=False)
        except Conflict:
            if self._orders:
                self.folder.blame(Ending(lost=TAKEN_AWAY))
            raise

    def move_files(self) -> None:
        if (orders := self._orders) is None:
            return
        if orders.staged:
            self._outputs_of(orders.briefing).follow()
        elif not self.folder.cause():
            try:
                stage(orders.briefing.assignment.spec, self.folder.lead, threading.Event(), self._console.download)
            except (JobError, Refused) as error:
                self.folder.blame(Ending(failure=str(error)))
            else:
                self._order(staged=True)

    def is_over(self) -> bool:
        """Whether all nodes have left, or those that have not never will."""
        if self._orders is None:
            return False
        if self._troubled_at is None and self.folder.cause():
            self._troubled_at = time.monotonic()
        patience = self._orders.briefing.assignment.spec.grace_seconds + SILENCE_SECONDS
        is_overdue = self._troubled_at is not None and time.monotonic() - self._troubled_at > patience
        return is_overdue or self.folder.have_all_exited()

    def finish(self) -> None:
        """Delivers all that is left, clears the folder, and reports the ending."""
        folder = self.folder
        self._orders = self._orders or folder.orders(strict=True)
        remains = folder.remains()
        if remains is None and self._orders and folder.started_ranks():
            folder.leave(remains := self._deliver_the_rest(self._orders.briefing))
        elif remains is None and folder.lead.provenance.exists():
            folder.leave(remains := self._keep_everything())
        elif remains is None and folder.has_given_up():
            folder.leave(remains := Remains(Ending(failure=NEVER_BRIEFED), []))
        kept = {folder.lead.root / path for path, _ in remains.kept} if remains else set()
        keep_only(folder.root, {*kept, folder.remains_file})
        self._console.call("finish", remains.ending.model_dump_json().encode() if remains else b"")
        self.has_finished = True
        if not kept:
            shutil.rmtree(folder.root, ignore_errors=True)

    def _deliver_the_rest(self, briefing: Briefing) -> Remains:
        nodes, lead, ending = self.folder.nodes, self.folder.lead, self._ending()
        masker, outputs = Masker(briefing.secrets.values()), self._outputs_of(briefing)
        for node in nodes:
            if not node.ending():
                EventsFile(node, masker).drain()
                tensorboard_files(node, masker).read()
            node.regain_access()
        self._send_the_rest()
        outputs.collect(succeeded=ending.succeeded)
        kept: dict[Path, str] = {}
        # A recipe declares all that is worth keeping. Without a provenance, the command never started.
        if briefing.software is None and lead.provenance.exists():
            self._gather_made_files()
            kept = dict.fromkeys(set(made_files(lead)) - outputs.stored(), NOT_DECLARED)
        kept |= outputs.left_out()
        self._note([*outputs.notes(), *([] if self._is_seen else _whereabouts(kept, lead.root))], briefing)
        self._send_the_rest()
        return Remains(ending, [(str(file.relative_to(lead.root)), reason) for file, reason in kept.items()])

    def _keep_everything(self) -> Remains:
        """The command has run, but only its orders could say which files are its outputs."""
        lead = self.folder.lead
        self._send_the_rest()
        self._gather_made_files()
        kept = [(str(file.relative_to(lead.root)), "the job's orders could not be read") for file in made_files(lead)]
        return Remains(Ending(failure=NO_ORDERS, seconds=self._ending().seconds), kept)

    def _gather_made_files(self) -> None:
        """What the other nodes made in their own homes and temporary folders moves to node 0's."""
        for node in self.folder.nodes[1:]:
            for file in list(made_files(node)):
                kind, *inner = file.relative_to(node.root).parts
                target = self.folder.lead.root.joinpath(kind, node.root.name, *inner)
                with suppress(OSError):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    file.rename(target)

    def _brief(self) -> bool:
        """False until the worker has seen the allocation."""
        if answer := self._console.call("briefing", job_id=self._job_id):
            orders = JobOrders(briefing=Briefing.model_validate(answer))
            self.folder.create(orders.briefing.assignment)
            if orders.briefing.failure:
                self.folder.blame(Ending(failure=orders.briefing.failure))
            self.folder.order(orders)
            self._orders = orders
        return bool(answer)

    def _order(self, **changes: Any) -> None:
        with self._ordering:
            assert self._orders
            if (orders := JobOrders(**dict(self._orders) | changes)) != self._orders:
                self.folder.order(orders)
                self._orders = orders

    def _outputs_of(self, briefing: Briefing) -> Outputs:
        if self._outputs is None:
            self._outputs = Outputs(
                briefing.assignment,
                self.folder.lead,
                _RemoteOutputs(self._console),
                lambda: OpenElsewhere(*self.folder.open_inodes()),
            )
            self._outputs.set_secrets(list(briefing.secrets.values()))
        return self._outputs

    def _send(self, *, final: bool) -> bool:
        if not self._has_provenance and self.folder.lead.provenance.exists():
            self._console.call("provenance", self.folder.lead.provenance.read_bytes())
            self._has_provenance = True
        client = cast(Client, _FeedClient(self._console))
        moved = [feed.send(client, self._run_id, final=final) for feed in self._feeds]
        for feed in self._feeds:
            feed.discard_sent()
        return any(moved)

    def _send_the_rest(self) -> None:
        while self._send(final=True):
            pass

    def _note(self, sentences: list[str], briefing: Briefing) -> None:
        for sentence in () if self._has_noted else sentences:
            Log(self.folder.lead.log, briefing.assignment.log_limit_mb).note(sentence)
        self._has_noted = True

    def _ending(self) -> Ending:
        """Of the whole job. A node that has vanished explains any failure of the others."""
        nodes, cause = self.folder.nodes, self.folder.cause()
        endings = [node.ending() for node in nodes]
        seconds = max(
            ending.seconds if ending else node.last_alive() for node, ending in zip(nodes, endings, strict=True)
        )
        # One that was killed at the end of its scheduler's grace period had at least begun to stop.
        ranks = self.folder.started_ranks() if cause else range(len(nodes))
        silent = [rank for rank in ranks if rank < len(nodes) and not (endings[rank] or nodes[rank].stop_reason())]
        if silent and not (cause and cause.stopped in (StopReason.USER, *LIMIT_REASONS)):
            cause = Ending(lost=f"{self.folder.name_of(silent[0])} went silent before its job had ended.")
        # With no cause on record, a node has failed to write it, or all have succeeded.
        own = (ending or Ending(stopped=node.stop_reason()) for node, ending in zip(nodes, endings, strict=True))
        cause = cause or next((ending for ending in own if not ending.succeeded), Ending())
        exit_code = endings[0].exit_code if cause.exit_code is None and endings[0] else cause.exit_code
        return cause.model_copy(update={"seconds": seconds, "exit_code": exit_code})


def _whereabouts(kept: Collection[Path], root: Path) -> list[str]:
    count = "1 file" if len(kept) == 1 else f"{len(kept):,} files"
    return [f"Not stored, and left on the cluster under {root}: {count} that the job made."] if kept else []


class _FeedClient:
    """Sends a feed's requests to this job's own routes."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def send(
        self, _method: str, path: str, data: bytes, _content_type: str, *, spool: str, offset: int, **_: Any
    ) -> Any:
        return self._console.call("events" if path.endswith("/events/") else "log", data, spool=spool, offset=offset)


class _RemoteOutputs:
    def __init__(self, console: Console) -> None:
        self._console = console

    def paths(self) -> list[str]:
        return list(self._console.call("outputs")["paths"])

    def store(self, path: str, source: Readable, facts: FileFacts) -> bool:
        query = {"path": path, "written_at": facts.written_at.isoformat(), "writing": facts.writing}
        try:
            self._console.call("store_output", Upload(source, facts.size), **query)
        except Refused as refusal:
            if refusal.status not in (HTTPStatus.INSUFFICIENT_STORAGE, HTTPStatus.REQUEST_ENTITY_TOO_LARGE):
                raise
            return False
        return True

    def remove(self, path: str) -> None:
        self._console.call("remove_output", path=path)
