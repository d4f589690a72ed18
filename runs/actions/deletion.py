"""Deletes runs and files. The request hides the thing, and its rows and files are then removed in batches."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any
from uuid import UUID

from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from runs.actions.evidence.history import lock_sealing, record_looks, record_training
from runs.actions.media import discard_unused_media
from runs.models import Charge, Evidence, Look, MetricPoint, PendingDeletion, Run, TrainingRecord
from teams.models import AuditEntry

logger = logging.getLogger(__name__)

DELETED_NAME = "Deleted run"
REQUEST_SECONDS = 3
# Above this, noting what a run trained on could by itself outlast a request.
REQUEST_ATTEMPTS = 50_000
BATCH_ROWS = 2000
# All else that refers to a run goes with it.
_KEPT_ROWS = (Run, Charge, Look, TrainingRecord)
# For its bill, its look, and a worker that reports late. Every other column returns to its default.
_KEPT_COLUMNS = (
    *("id", "team_id", "kind", "name", "status", "parent_id", "final_step", "events_accepted"),
    *("worker_id", "price_per_hour", "cost", "created_at", "started_at", "finished_at", "released_at"),
    *("ingested_at", "deleted_at", "token_cost"),
)


def discard_run(run: Run) -> None:
    """Call inside a transaction. Once that commits, no route has the run, and its idempotency key is free."""
    Run.objects.filter(pk=run.pk).update(deleted_at=Now(), name=DELETED_NAME, idempotency_key=None)
    # A run's name may be, or may once have been, its command line, with whatever password was typed there.
    entries = list(AuditEntry.objects.filter(team=run.team_id, target=str(run.pk), detail__has_key="name"))
    for entry in entries:
        del entry.detail["name"]
    AuditEntry.objects.bulk_update(entries, ["detail"])
    pending = PendingDeletion.objects.create(run_id=run.pk)
    if run.last_seq <= REQUEST_ATTEMPTS:
        transaction.on_commit(lambda: _remove(pending, REQUEST_SECONDS))


def discard_file(key: str) -> None:
    """Call inside the transaction that deletes the row which names it."""
    pending = PendingDeletion.objects.create(key=key)
    transaction.on_commit(lambda: _remove(pending, REQUEST_SECONDS))


def remove_unused_media(team_id: Any) -> None:
    """The reconciler removes the files for which there is no time."""
    deadline = time.monotonic() + REQUEST_SECONDS
    for pending in takewhile(lambda _: time.monotonic() < deadline, discard_unused_media(team_id)):
        _remove(pending, REQUEST_SECONDS)


def finish_deletions() -> None:
    """Covers what is too large for a request, and whatever a crash or an absent storage interrupted."""
    for pending in PendingDeletion.objects.order_by("id"):
        _remove(pending, math.inf)


def _remove(pending: PendingDeletion, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    try:
        if pending.key:
            default_storage.delete(pending.key)
        elif pending.run_id and not all(done and time.monotonic() < deadline for done in _steps(pending.run_id)):
            return
        PendingDeletion.objects.filter(pk=pending.pk).delete()
    except Exception:  # The deletion stands, and one that cannot be finished must not hold up the others.
        logger.exception("%s could not be removed; it will be tried again.", pending.key or f"Run {pending.run_id}")


def _steps(run_id: UUID) -> Iterator[bool]:
    """Yields after each step, which can be repeated safely: False if another process is sealing or removing the run."""
    with transaction.atomic():
        if free := lock_sealing(run_id, wait=False):
            _empty(Run.with_deleted.get(pk=run_id))
    yield free
    for rows in _rows_of(run_id):
        while batch := list(rows.values_list("pk", flat=True)[:BATCH_ROWS]):
            with transaction.atomic():
                if free := lock_sealing(run_id, wait=False):
                    rows.model._base_manager.filter(pk__in=batch).only("pk").delete()
            yield free
    # After the rows, so that a backup never names a file that is gone. By listing, so that none is missed.
    for key in _keys_under(f"runs/{run_id}"):
        default_storage.delete(key)
        yield True
    remove_unused_media(Run.with_deleted.values_list("team", flat=True).get(pk=run_id))


def _empty(run: Run) -> None:
    record_training(run)
    record_looks(run)
    # Before the rows that it signed, or the daily check would report it as damaged.
    Evidence.objects.filter(run=run).delete()
    kept = {name: getattr(run, name) for name in _KEPT_COLUMNS}
    Run(**kept, concluded_at=run.concluded_at or timezone.now()).save(force_update=True)


def _rows_of(run_id: UUID) -> Iterator[QuerySet[Any]]:
    # These would otherwise go in one piece with their series.
    yield MetricPoint.objects.filter(series__run=run_id)
    for relation in Run._meta.related_objects:
        model: Any = relation.related_model
        if model not in _KEPT_ROWS:
            yield model._base_manager.filter(**{relation.field.name: run_id})


def _keys_under(folder: str) -> Iterator[str]:
    """Each folder after its files, since the storage deletes one only when it is empty."""
    with suppress(FileNotFoundError):
        folders, files = default_storage.listdir(folder)
        yield from (f"{folder}/{name}" for name in files)
        for name in folders:
            yield from _keys_under(f"{folder}/{name}")
        yield folder
