"""Retention. Only logs, traces and their media go, on which no figure depends, and their signed hashes stay."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Literal

from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from runs.actions.evidence.history import record_training
from runs.evidence.assessment import FILES_CHECK, files_checked
from runs.evidence.bundle import layout
from runs.models import Evidence, Run, Trace
from runs.queries.sealed import Sealed
from teams.actions.teams import OPERATOR
from teams.models import AuditEntry

Part = Literal["log", "traces"]
KEEP_TAG = "keep"


@dataclass(frozen=True)
class Pruning:
    # Path in the bundle to its size.
    files: dict[str, int]
    # Why they were kept after all.
    refusal: str | None = None


def runs_due(part: Part, days: int) -> QuerySet[Run]:
    old = Run.objects.filter(evidence__isnull=False, concluded_at__lte=timezone.now() - timedelta(days=days))
    # In any case of letters: the tag stands between a run and a loss that cannot be undone.
    spared = Q(tags__icontains=f'"{KEEP_TAG}"') | Q(evidence__omitted__has_any_keys=_paths(part))
    return old.exclude(spared).select_related("evidence").order_by("concluded_at")


def prune(run: Run, part: Part, *, dry_run: bool = False) -> Pruning:
    """A file that is not as it was sealed stays: calling it pruned would make damaged evidence look sound."""
    sealed = Sealed(run)
    signed = {path: digest for path, digest in sealed.expected().items() if _is_of(part, path) and digest.size}
    files = {path: digest.size for path, digest in signed.items()}
    if sealed.fault or (files and run.evidence.damage) or any(sealed.read(path) != signed[path] for path in signed):
        return Pruning(files, "its evidence is not as it was sealed")
    if files and not dry_run:
        _remove(run, part, files)
    return Pruning(files)


def _paths(part: Part) -> list[str]:
    return [layout.LOG] if part == "log" else list(layout.TRACES.values())


def _is_of(part: Part, path: str) -> bool:
    return path in _paths(part) or (part == "traces" and path.startswith(layout.MEDIA))


@transaction.atomic
def _remove(run: Run, part: Part, files: dict[str, int]) -> None:
    evidence = Evidence.objects.select_for_update().get(run=run)
    evidence.omitted |= dict.fromkeys(files, "pruned")
    for check in evidence.comparison["checks"]:
        if (check["name"], check["result"]) == (FILES_CHECK, "passed"):
            check["detail"] = files_checked(evidence.omitted)
    evidence.save(update_fields=["omitted", "comparison"])
    if part == "log":
        for key in run.log_chunks.values_list("key", flat=True):
            transaction.on_commit(partial(default_storage.delete, key))
        run.log_chunks.all().delete()
        Run.objects.filter(pk=run.pk).update(log_size=0)
    else:
        record_training(run)
        Trace.objects.filter(attempt__run=run).delete()
        run.search_blocks.all().delete()
        # The reconciler removes the files that nothing else uses.
        run.media_uses.all().delete()
        run.attempts.filter(has_trace=True).update(has_trace=False)
    detail = {"name": run.name, "removed": part, "bytes": sum(files.values())}
    AuditEntry.objects.create(
        team_id=run.team_id, actor=OPERATOR, action="run.prune", target=str(run.id), detail=detail
    )
