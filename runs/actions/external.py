"""Runs that execute somewhere else and report over HTTP. Silence marks one as lost, and any report brings it back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Literal, Self
from uuid import UUID

from django.db import transaction
from django.db.models import DateTimeField, ExpressionWrapper, F
from django.db.models.functions import Greatest, Now
from django.utils import timezone
from pydantic import BeforeValidator, Field, StrictInt, model_validator

from heldout.protocol import MAX_EVENT_BYTES
from runs.actions.evidence.check import reassess_if_changed
from runs.actions.ingest import IngestReport, ingest, ingest_locked, lock_open_run
from runs.actions.ingest.batch import is_held_out_result
from runs.actions.ingest.rows import row_id
from runs.actions.locks import lock_run
from runs.actions.outputs import Origin, masker_for, remove_output, settle_outputs, store_output
from runs.actions.status import change_status
from runs.actions.storage import Readable, append_log
from runs.evidence.managed import Regrader
from runs.models import Attempt, Output, RankExit, Run, SpoolPosition
from runs.protocol.events import MAX_MESSAGE_CHARACTERS, EventError, TaskCompleted
from runs.protocol.parsing import agrees, may_be_held_out_result, parse_event
from runs.protocol.text import storable
from runs.protocol.vocabulary import EXECUTING, Phase, RunKind, Status, StopReason
from runs.queries.sealed import Sealed
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused, TooLarge
from teams.validation import Body

_LEASE_COLUMNS = ("lease_expires_at",)

MAX_LOG_BYTES = 1024**3
MAX_OUTPUTS = 100_000
LOG_CUT = b"\n[heldout] The log reached its limit of 1 GiB and is cut from here. Events are still read.\n"

# No result is this short, and a sender may skip the spaces around a line.
HARMLESS_GAP_BYTES = 64

MAX_RANKS = 100_000
INTERRUPTED = "The job was interrupted."


def require_reporter(member: Membership, run: Run) -> None:
    require_role(member, Role.MEMBER)
    if run.kind != RunKind.EXTERNAL:
        raise Conflict(f"Only an external run reports over HTTP, and this run is {run.kind}.")


def _renew_lease(member: Membership, run: Run, *, save: bool = True) -> Run:
    """Returns the run as it is now, locked until the transaction ends.

    A caller that writes the run's row anyway can save its `_LEASE_COLUMNS` with the rest.
    """
    require_reporter(member, run)
    run = lock_run(run.id)
    if run.ingested_at:
        return run
    # Not `last_heard_at`: a wrapper's heartbeat must not hide that the program inside it has gone silent.
    run.lease_expires_at = timezone.now() + timedelta(seconds=run.idle_timeout or 0)
    if save or run.status == Status.LOST:
        run.save(update_fields=_LEASE_COLUMNS)
    if run.status == Status.LOST:
        # Only a run that has ended may stay archived.
        status = Status.STOPPING if run.stop_requested else Status.RUNNING
        change_status(run.id, expect=[Status.LOST], to=status, archived_at=None)
        run.refresh_from_db()
    return run


@transaction.atomic
def heartbeat(member: Membership, run: Run) -> Run:
    return _renew_lease(member, run)


@transaction.atomic
def mark_idle_lost() -> None:
    quiet_from = ExpressionWrapper(F("last_heard_at") + F("idle_timeout") * timedelta(seconds=1), DateTimeField())
    live = Run.objects.filter(kind=RunKind.EXTERNAL, status__in=EXECUTING, concluded_at=None)
    idle = live.alias(due=Greatest(quiet_from, "lease_expires_at")).filter(due__lt=timezone.now())
    # A locked run is reporting at this moment.
    for run in idle.select_for_update(no_key=True, skip_locked=True).only("idle_timeout"):
        reason = f"Nothing was heard from this run for {run.idle_timeout:,} seconds. It comes back if it reports again."
        change_status(run.id, expect=EXECUTING, to=Status.LOST, reason=reason)


@dataclass
class Piece:
    """A request's body. With `spool`, it begins at `offset` in the stream of bytes that has this name."""

    data: bytes
    token: str
    spool: str | None = None
    offset: int = 0
    # Where the sender goes on from. Set once the piece is stored.
    position: int | None = None


@transaction.atomic
def take_events(member: Membership, run: Run, piece: Piece, split: Callable[[bytes], list[bytes]]) -> IngestReport:
    run = _renew_lease(member, run, save=False)
    with unseen_part(run, piece) as fresh:
        if fresh is None:
            _renew_lease(member, run)
            return IngestReport()
        masker = masker_for(member.team_id, piece.token)
        return ingest_locked(run, masker.events(split(fresh)), also_save=_LEASE_COLUMNS)


@transaction.atomic
def take_log(member: Membership, run: Run, piece: Piece, *, more: bool) -> None:
    """With `more`, an end that could be the start of a secret is left for the sender to send again."""
    run = _renew_lease(member, run)
    with unseen_part(run, piece) as fresh:
        if fresh is None:
            return
        masker = masker_for(member.team_id, piece.token)
        text, held = masker.split(fresh) if more and piece.spool else (masker.text(fresh), b"")
        piece.data = piece.data.removesuffix(held)
        append_capped_log(run, text)


def append_capped_log(run: Run, text: bytes) -> None:
    """The run must be locked."""
    room = MAX_LOG_BYTES - run.log_size
    append_log(run.id, text if len(text) <= room else text[:room] + LOG_CUT if room >= 0 else b"")


def require_room_for_output(run: Run, path: str) -> None:
    if run.outputs.exclude(path=path).count() >= MAX_OUTPUTS:
        raise TooLarge(f"A run holds at most {MAX_OUTPUTS:,} outputs. Pack small files into an archive.", "path")


def take_output(member: Membership, run: Run, path: str, source: Readable, origin: Origin) -> Output:
    # Refused before the file is read, and the run is not locked while it is.
    with transaction.atomic():
        _renew_lease(member, run)
        require_room_for_output(lock_open_run(run.id), path)
    if masker_for(member.team_id, *origin.secrets).sentence(path) != path:
        raise Refused("The file's name holds a secret. Rename it.", "path")
    return store_output(run.id, path, source, origin)


def withdraw_output(member: Membership, run: Run, path: str) -> None:
    heartbeat(member, run)
    remove_output(run.id, path)


@contextmanager
def unseen_part(run: Run, piece: Piece) -> Iterator[bytes | None]:
    """The part of the piece that is not stored yet, or None. The position moves in the transaction that stores it."""
    if piece.spool is None:
        yield piece.data
        return
    spool, _ = SpoolPosition.objects.get_or_create(run=run, name=piece.spool)
    known = max(spool.position - piece.offset, 0)
    yield piece.data[known:] if known < len(piece.data) or not spool.position else None
    piece.position = spool.position = max(spool.position, piece.offset + len(piece.data))
    spool.save(update_fields=["position"])


def note_gap(run: Run, piece: Piece) -> None:
    """Records events that never arrived, since no verdict may stand if a held-out result is among them.

    A piece may begin beyond what is stored of its stream only if it is a long line that was shortened.
    """
    if piece.spool is None or (len(piece.data) >= MAX_EVENT_BYTES and b"\n" not in piece.data.rstrip()):
        return
    stored = SpoolPosition.objects.filter(run=run, name=piece.spool).values_list("position", flat=True).first()
    if (gap := piece.offset - (stored or 0)) > HARMLESS_GAP_BYTES:
        ingest(run.id, [EventError(f"{gap:,} bytes of the job's events never arrived.")])


def note_refused_batch(run: Run, body: bytes | None) -> None:
    """`body` is None if it was refused unread. The sender is told, so later held-out results clear the mark."""
    if body is None or may_be_held_out_result(body):
        Run.objects.filter(pk=run.pk, ingested_at=None).update(batch_refused=True)


@transaction.atomic
def note_late_results(run: Run, lines: list[bytes], regrader: Regrader) -> None:
    """Sealed evidence takes nothing more, so a result that it lacks withdraws its verdict, as damage does."""
    run = lock_run(run.id)
    is_sealed = hasattr(run, "evidence")
    if (is_sealed and run.evidence.verdict == "unavailable") or not (late := _count_unknown(run, lines)):
        return
    Run.objects.filter(pk=run.pk).update(results_lost=F("results_lost") + late)
    if is_sealed:
        reassess_if_changed(Sealed(Run.objects.get(pk=run.pk)), {}, regrader)


def _count_unknown(run: Run, lines: list[bytes]) -> int:
    """A request that is sent again holds nothing new, and a task that has no baseline could not have been paired."""
    results: list[tuple[UUID, TaskCompleted]] = []
    for line in lines:
        with suppress(EventError):
            if isinstance(event := parse_event(line), TaskCompleted) and is_held_out_result(event):
                results.append((row_id(run.id, *event.identity()), event))
    stored = Attempt.objects.filter(id__in={key for key, _ in results})
    prints = {key: bytes(mark) for key, mark in stored.values_list("id", "completion_fingerprint") if mark}
    unknown = [event.task_id for key, event in results if not (key in prints and agrees(event, prints[key]))]
    paired = set(run.attempts.filter(phase=Phase.BASELINE, task_id__in=set(unknown)).values_list("task_id", flat=True))
    return sum(task_id in paired for task_id in unknown)


class Finish(Body):
    """`interrupted` is for a job that may be started again: the run is lost until it is."""

    status: Literal["succeeded", "failed", "stopped", "interrupted"]
    exit_code: Annotated[StrictInt, Field(gt=-(2**31), lt=2**31)] | None = None
    reason: Annotated[str, BeforeValidator(storable)] | None = None
    rank: Annotated[StrictInt, Field(ge=0, lt=MAX_RANKS)] = 0
    ranks: Annotated[StrictInt, Field(ge=1, le=MAX_RANKS, description="The run ends when this many have.")] = 1
    restart: Annotated[StrictInt, Field(ge=0, lt=2**31, description="How often the job has been requeued.")] = 0

    @model_validator(mode="after")
    def _rank_exists(self) -> Self:
        if self.rank >= self.ranks:
            raise ValueError("needs a rank below ranks, since ranks count from 0")
        return self


@transaction.atomic
def finish(member: Membership, run: Run, ending: Finish, token: str) -> None:
    """Record how one rank ended. The last rank ends the run. Saying the same again changes nothing."""
    run = _renew_lease(member, run)
    reason = masker_for(member.team_id, token).sentence(ending.reason or "").strip()[:MAX_MESSAGE_CHARACTERS]
    if run.ingested_at:
        _require_repeat(run, ending)
    else:
        _record_exit(run, ending, reason)


def _require_repeat(run: Run, ending: Finish) -> None:
    if not run.rank_exits.filter(restart=ending.restart, rank=ending.rank, status=ending.status).exists():
        raise Conflict(f"This run has already finished as {run.status}.", "status")


def _record_exit(run: Run, ending: Finish, reason: str) -> None:
    outcome = {"status": ending.status, "exit_code": ending.exit_code, "reason": reason or None}
    run.rank_exits.update_or_create(restart=ending.restart, rank=ending.rank, defaults=outcome)
    if ending.status == "stopped":
        change_status(run.id, expect=[Status.RUNNING], to=Status.STOPPING, stop_requested=StopReason.USER)
        run.stop_requested = StopReason.USER
    exits = run.rank_exits.filter(restart=ending.restart, rank__lt=ending.ranks)
    if exits.count() < ending.ranks:
        return
    # The first failure is the cause. The other ranks usually fail, or are interrupted, because it did.
    failure = exits.filter(status="failed").order_by("id").first()
    interruption = exits.filter(status="interrupted").order_by("id").first()
    if interruption and not (failure or run.stop_requested):
        sentence = f"{interruption.reason or INTERRUPTED} The run comes back if the job starts again."
        settle_outputs(run.id, Status.LOST, interruption.exit_code)
        change_status(run.id, expect=EXECUTING, to=Status.LOST, reason=sentence)
        # Not every scheduler counts restarts, so the next one may report under the same number.
        exits.delete()
    else:
        _end(run, failure, ending)


def _end(run: Run, failure: RankExit | None, last: Finish) -> None:
    # A program that exits with 0 when it is told to stop has still not done all its work.
    if run.stop_requested:
        status, reason = Status.STOPPED, run.stop_requested
    elif failure:
        cause = failure.reason or "The job reported that it failed."
        status, reason = Status.FAILED, f"Rank {failure.rank}: {cause}" if last.ranks > 1 else cause
    else:
        status, reason = Status.SUCCEEDED, None
    settle_outputs(run.id, status, (failure or last).exit_code)
    ended = {"exit_code": (failure or last).exit_code, "released_at": Now(), "ingested_at": Now()}
    change_status(run.id, expect=EXECUTING, to=status, reason=reason, lease_expires_at=None, **ended)
