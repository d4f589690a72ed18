"""Events, log text and outputs from an external run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from django.db import transaction

from runs.actions.external.presence import LEASE, hear, heartbeat
from runs.actions.ingest import IngestReport, ingest_locked, lock_open_run
from runs.actions.logs import append_log
from runs.actions.masking import masker_for
from runs.actions.outputs import Origin, remove_output, store_output
from runs.actions.storage import Readable
from runs.models import Output, Run, SpoolPosition
from teams.models import Membership
from teams.refusals import Refused, TooLarge

MAX_LOG_BYTES = 1024**3
MAX_OUTPUTS = 100_000
LOG_CUT = b"\n[heldout] The log reached its limit of 1 GiB and is cut from here. Events are still read.\n"


@dataclass
class Piece:
    """A request's body. With `spool`, it begins at `offset` in the stream of bytes that its sender calls so."""

    data: bytes
    token: str
    spool: str | None = None
    offset: int = 0
    # Where the sender goes on from. Set once the piece is stored.
    position: int | None = None


@transaction.atomic
def take_events(member: Membership, run: Run, piece: Piece, split: Callable[[bytes], list[bytes]]) -> IngestReport:
    run = hear(member, run, save=False)
    with _taking(run, piece) as fresh:
        if fresh is None:
            hear(member, run)
            return IngestReport()
        masker = masker_for(member.team_id, piece.token)
        return ingest_locked(run, masker.events(split(fresh)), also_save=LEASE)


@transaction.atomic
def take_log(member: Membership, run: Run, piece: Piece, *, more: bool) -> None:
    """With `more`, an end that could be the start of a secret is left for the sender to send again."""
    run = hear(member, run)
    with _taking(run, piece) as fresh:
        if fresh is None:
            return
        masker = masker_for(member.team_id, piece.token)
        text, held = masker.split(fresh) if more and piece.spool else (masker.text(fresh), b"")
        piece.data = piece.data.removesuffix(held)
        room = MAX_LOG_BYTES - run.log_size
        append_log(run.id, text if len(text) <= room else text[:room] + LOG_CUT if room >= 0 else b"")


def take_output(member: Membership, run: Run, path: str, source: Readable, origin: Origin) -> Output:
    # Refused before the file is read, and the run is not locked while it is.
    with transaction.atomic():
        hear(member, run)
        if lock_open_run(run.id).outputs.exclude(path=path).count() >= MAX_OUTPUTS:
            raise TooLarge(f"A run holds at most {MAX_OUTPUTS:,} outputs. Pack small files into an archive.", "path")
    if masker_for(member.team_id, *origin.secrets).sentence(path) != path:
        raise Refused("The file's name holds a secret. Rename it.", "path")
    return store_output(run.id, path, source, origin)


def withdraw_output(member: Membership, run: Run, path: str) -> None:
    heartbeat(member, run)
    remove_output(run.id, path)


@contextmanager
def _taking(run: Run, piece: Piece) -> Iterator[bytes | None]:
    """The part of the piece that is not stored yet, or None. The position moves in the transaction that stores it."""
    if piece.spool is None:
        yield piece.data
        return
    spool, _ = SpoolPosition.objects.get_or_create(run=run, name=piece.spool)
    known = max(spool.position - piece.offset, 0)
    yield piece.data[known:] if known < len(piece.data) or not spool.position else None
    piece.position = spool.position = max(spool.position, piece.offset + len(piece.data))
    spool.save(update_fields=["position"])
