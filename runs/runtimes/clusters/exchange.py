"""A cluster job's folder, through which its nodes get their orders and hear of each other.

Whoever carries the job's reports also writes its orders: node 0 if it can reach the console, or else the worker.
"""

import base64
import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from uuid import UUID, uuid4

from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel

from runs.protocol.vocabulary import StopReason
from runs.runtimes.folder import Assignment, Ending, RunFolder, write_whole

TICKET_VARIABLE = "HELDOUT_JOB"
_CLAIM = re.compile(r"started-(\d+)-\w+")


class Ticket(BaseModel):
    """All that a node knows when the scheduler starts it, besides its token."""

    run_id: UUID
    folder: Path
    nodes: int
    console_url: str | None
    # The most that the allocation may last.
    seconds: float
    # The run's job has ended, and this one only delivers what that left.
    collect: bool = False
    # It then takes charge of the files that are not stored.
    worker_sees_folder: bool = False


class Briefing(BaseModel):
    """What a job needs in order to start."""

    # The only one of the scheduler's jobs that may execute the run.
    job_id: str
    # The start of the allocation, in seconds since the epoch. Deadlines count from it.
    allocated_at: float
    assignment: Assignment
    secrets: dict[str, str]
    # Of a recipe's job: the versions on which it qualifies.
    software: dict[str, str] | None
    # Why the secrets could not be read.
    failure: str | None = None


class JobOrders(BaseModel):
    briefing: Briefing
    # The code and inputs are in place.
    staged: bool = False
    stop: StopReason | None = None


class Remains(NamedTuple):
    """Written once all else is delivered, and before the folder is cleared."""

    ending: Ending
    # The files that were not stored, by their paths in node 0's folder, each with the reason.
    kept: list[tuple[str, str]]


class JobFolder:
    def __init__(self, ticket: Ticket, token: str) -> None:
        self.root = ticket.folder
        self.nodes = [RunFolder(self.root / f"node-{rank}") for rank in range(ticket.nodes)]
        self.lead = self.nodes[0]
        # Node 0's address and port.
        self.rendezvous = self.root / "rendezvous"
        self.remains_file = self.root / "remains"
        self._orders = self.root / "orders"
        self._cause = self.root / "cause"
        # The orders hold the run's secrets, and a cluster's disks are backed up and read by many.
        self._cipher = Fernet(base64.urlsafe_b64encode(hashlib.sha256(token.encode()).digest()))

    def create(self, assignment: Assignment) -> None:
        """All nodes work in node 0's folder, and each has its own home and spools."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        assignment.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        for node in self.nodes:
            if not node.root.exists():
                os.close(node.create(assignment))
            for shared in (node.work, node.inputs, node.resume) if node is not self.lead else ():
                if not shared.is_symlink():
                    with suppress(FileNotFoundError):
                        shared.rmdir()
                    shared.symlink_to(self.lead.root / shared.name)

    def claim(self, job_id: str, rank: int) -> bool:
        """False if the scheduler has started this node's part of the job before."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            (self.root / f"started-{rank}-{hashlib.sha256(job_id.encode()).hexdigest()[:16]}").mkdir()
        except FileExistsError:
            return False
        return True

    def started_ranks(self) -> list[int]:
        return sorted({int(found[1]) for path in self.root.glob("*") if (found := _CLAIM.fullmatch(path.name))})

    def give_up(self) -> None:
        """Tells a job that waited in vain for its orders from one that could not start on its nodes."""
        (self.root / "gave-up").mkdir(exist_ok=True)

    def has_given_up(self) -> bool:
        return any(path.name == "gave-up" for path in self.root.glob("*"))

    def is_prepared(self) -> bool:
        """Whether node 0 has unpacked the code."""
        return self._read(self.lead.provenance) is not None

    def order(self, orders: JobOrders) -> None:
        write_whole(self._orders, self._cipher.encrypt(orders.model_dump_json().encode()).decode())

    def orders(self, *, strict: bool = False) -> JobOrders | None:
        with suppress(InvalidToken):
            if text := self._read(self._orders, strict=strict):
                return JobOrders.model_validate_json(self._cipher.decrypt(text))
        return None

    def blame(self, cause: Ending) -> None:
        """Only the first counts: when one node's part ends, the others usually fail for want of it."""
        draft = self.root / f"cause-{uuid4().hex}"
        with suppress(OSError):
            draft.write_text(cause.model_dump_json())
            os.link(draft, self._cause)

    def cause(self) -> Ending | None:
        text = self._read(self._cause)
        return Ending.model_validate_json(text) if text else None

    def leave(self, remains: Remains) -> None:
        write_whole(self.remains_file, json.dumps([remains.ending.model_dump(), remains.kept]))

    def remains(self) -> Remains | None:
        if not (text := self._read(self.remains_file, strict=True)):
            return None
        ending, kept = json.loads(text)
        return Remains(Ending(**ending), kept)

    def note_open(self, rank: int, inodes: tuple[list[int], list[int]]) -> None:
        write_whole(self.root / f"open-{rank}", json.dumps(inodes))

    def open_inodes(self) -> tuple[set[int], set[int]]:
        """What `note_open` last said on each node."""
        texts = (self._read(self.root / f"open-{rank}") for rank in range(len(self.nodes)))
        notes = [json.loads(text) for text in texts if text]
        return {inode for now, _ in notes for inode in now}, {inode for _, lately in notes for inode in lately}

    def mark_exited(self, rank: int) -> None:
        (self.root / f"exited-{rank}").mkdir()

    def have_all_exited(self) -> bool:
        return {f"exited-{rank}" for rank in range(len(self.nodes))} <= {path.name for path in self.root.iterdir()}

    def _read(self, path: Path, *, strict: bool = False) -> bytes | None:
        """Listing the folder makes an NFS client drop what it remembers of the files in it.

        Whoever polls can take a failed read for no news. Whoever clears the folder must be `strict`.
        """
        with suppress(FileNotFoundError if strict else OSError):
            if path in path.parent.iterdir():
                return path.read_bytes()
        return None

    def name_of(self, rank: int) -> str:
        return f"Node {rank + 1} of {len(self.nodes)}"
