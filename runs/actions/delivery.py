"""What a supervisor sends, in ways that make sending it twice harmless."""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from django.db import transaction

from runs.actions.ingest import ingest_locked, lock_open_run
from runs.models import Run
from runs.protocol.text import storable


def delivered_offsets(run_id: UUID) -> tuple[int, int]:
    """How much of the log's spool, and of the events' spool, is stored."""
    log_size, delivered = Run.objects.values_list("log_size", "delivered").get(pk=run_id)
    return log_size, delivered.get("events", 0)


@transaction.atomic
def deliver_events(run_id: UUID, lines: Sequence[object], start: int, end: int) -> int:
    """Store the lines that fill the spool from `start` to `end`, unless they are stored. Returns where to go on."""
    run = lock_open_run(run_id)
    if (stored := run.delivered.get("events", 0)) != start:
        return int(stored)
    run.delivered |= {"events": end}
    ingest_locked(run, lines, also_save=["delivered"])
    return end


def record_provenance(run_id: UUID, provenance: dict[str, Any]) -> None:
    Run.objects.filter(pk=run_id, ingested_at=None).update(provenance=storable(provenance))
