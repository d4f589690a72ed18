"""The outputs that a run lacks: those it never made, did not finish or did not store."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.utils import timezone

from heldout.files import UNFINISHED_FOLDER, matches
from runs.evidence.record import OutputEntry
from runs.models import Run, UnstoredFiles
from runs.protocol.vocabulary import RunKind
from runs.queries.sealed import Sealed
from runs.queries.workers import online_workers


@dataclass(frozen=True)
class Unstored:
    """What a job made that is not among its outputs."""

    count: int = 0
    size: int = 0
    files: list[dict[str, Any]] = field(default_factory=list)
    kept_until: datetime | None = None
    expired: bool = False
    storing: bool = False
    problem: str | None = None
    worker_online: bool = False


def declared_outputs(run: Run) -> list[str]:
    return list((run.spec or run.request).get("outputs", []))


def missing_outputs(run: Run) -> list[str]:
    """The declared patterns that matched nothing, once nothing more can arrive."""
    if run.ingested_at is None or run.started_at is None:
        return []
    paths = list(run.outputs.values_list("path", flat=True))
    return [pattern for pattern in declared_outputs(run) if not any(matches(pattern, path) for path in paths)]


def unfinished_outputs(run: Run) -> int:
    return run.outputs.filter(path__startswith=UNFINISHED_FOLDER).count()


def left_out_of_import(run: Run) -> list[OutputEntry]:
    """The outputs that an imported run's bundle named, but did not carry."""
    record = Sealed(run).record if run.kind == RunKind.IMPORTED else None
    return [entry for entry in record.outputs if entry.file in run.evidence.omitted] if record else []


def unstored_of(run: Run) -> Unstored:
    row = UnstoredFiles.objects.filter(run=run).first() if run.ingested_at else None
    if row is None:
        return Unstored()
    return Unstored(
        count=row.count,
        size=row.size,
        files=row.files,
        kept_until=row.kept_until,
        expired=row.kept_until <= timezone.now() and not row.requested,
        storing=bool(row.requested),
        problem=row.problem,
        worker_online=online_workers(run.specification.cluster if run.spec else None).filter(runs=run).exists(),
    )
