"""Events that an external run sent and the console did not take. No verdict may stand without the held-out ones."""

from contextlib import suppress
from uuid import UUID

from django.db import transaction
from django.db.models import F

from heldout.protocol import MAX_EVENT_BYTES
from runs.actions.evidence.check import settle_if_changed
from runs.actions.external.reports import Piece
from runs.actions.ingest import ingest
from runs.actions.ingest.batch import is_held_out_result
from runs.actions.ingest.lock import lock_run
from runs.actions.ingest.rows import row_id
from runs.evidence.managed import Regrader
from runs.models import Attempt, Run, SpoolPosition
from runs.protocol.events import EventError, TaskCompleted
from runs.protocol.fingerprints import agrees
from runs.protocol.parsing import may_be_held_out_result, parse_event
from runs.protocol.vocabulary import Phase
from runs.queries.sealed import Sealed

# A result takes more than this. A sender may skip the spaces around a line.
HARMLESS_GAP_BYTES = 64


def note_gap(run: Run, piece: Piece) -> None:
    """A piece may begin beyond what is stored of its stream only if it is a long line that was shortened."""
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
        settle_if_changed(Sealed(Run.objects.get(pk=run.pk)), {}, regrader)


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
