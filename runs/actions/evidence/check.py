"""Checks sealed evidence again: on request, on export, on a page view and once a day."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial

from django.core.cache import cache
from django.db import transaction
from django.utils import timezone

from runs.evidence.assessment import Assessment, assess, damaged
from runs.evidence.bundle import layout
from runs.evidence.bundle.layout import Digest
from runs.evidence.managed import Regrader
from runs.models import Document, Evidence, Run
from runs.protocol.manifest import GRADING_RULES
from runs.protocol.vocabulary import RunKind
from runs.queries.changes import change_documents
from runs.queries.results import results_of
from runs.queries.sealed import Sealed, report_of

logger = logging.getLogger(__name__)

RECHECK_AFTER = timedelta(days=1)
RECHECK_SECONDS = 5
# What a quick check may read: the adapter, and also some rows and small files. Opening a file has a cost too.
QUICK_ADAPTER_BYTES = 128 * 1024 * 1024
QUICK_BYTES = 4 * 1024 * 1024
OPENING_BYTES = 16 * 1024
# For each attempt of a phase that must be passed over to find its traces, which may be few.
SEARCHING_BYTES = 64
# Page views read that much of a run only once in this time, and a share of it in between.
THROTTLE_SECONDS = 60
THROTTLED_SHARE = 0.25


def recheck(run: Run, regrader: Regrader) -> None:
    """Read every sealed file, and compute the comparison again."""
    if hasattr(run, "evidence"):
        sealed = Sealed(run)
        run.evidence.checked_at = timezone.now()
        _reassess(sealed, {path: sealed.read(path) for path in sealed.expected()}, regrader)
        run.evidence.save(update_fields=["checked_at"])


def quick_check(run: Run, regrader: Regrader) -> None:
    """For every view of a comparison. It reads only a part of a large run."""
    if hasattr(run, "evidence"):
        sealed = Sealed(run)
        share = 1 if cache.add(f"checked:{run.id}", True, THROTTLE_SECONDS) else THROTTLED_SHARE
        found = {path: sealed.read(path) for path in _affordable(sealed, share * QUICK_BYTES)}
        (_reassess if _is_of_other_rules(sealed) else reassess_if_changed)(sealed, found, regrader)


def _is_of_other_rules(sealed: Sealed) -> bool:
    """Whether it has yet to be checked against today's grading rules."""
    evidence = sealed.run.evidence
    graded_by = evidence.comparison.get("regraded_by") or (evidence.manifest or {}).get("grading_rules", 1)
    return bool(evidence.manifest and graded_by != GRADING_RULES and sealed.record)


def recheck_due(regrader: Regrader) -> None:
    """Works through the evidence that has gone longest unchecked, and starts no new check after a few seconds."""
    deadline = time.monotonic() + RECHECK_SECONDS
    due = Evidence.objects.filter(checked_at__lt=timezone.now() - RECHECK_AFTER).select_related("run")
    while time.monotonic() < deadline and (evidence := due.order_by("checked_at").first()):
        # Moved first, so that two workers do not both take it, and one that cannot be read holds up no other.
        if due.filter(pk=evidence.pk).update(checked_at=timezone.now()):
            try:
                recheck(evidence.run, regrader)
            except Exception:
                logger.exception("The evidence of run %s could not be checked.", evidence.run_id)


def reassess_if_changed(sealed: Sealed, found: Mapping[str, Digest | None], regrader: Regrader) -> None:
    """The same bytes give the same comparison, so it is computed again only when a hash says that it must be."""
    if sealed.damage(found) != sealed.run.evidence.damage:
        _reassess(sealed, found, regrader)


def _reassess(sealed: Sealed, found: Mapping[str, Digest | None], regrader: Regrader) -> None:
    """Store the comparison and the report that follow from the digests in `found`."""
    run, evidence, rows = sealed.run, sealed.run.evidence, partial(results_of, sealed.run)
    # What retention removed while the files were read is no damage.
    evidence.refresh_from_db(fields=["omitted"])
    evidence.damage = sealed.damage(found)
    if sealed.record:
        assessment = assess(sealed.record, rows, regrader, evidence.damage, evidence.omitted)
    else:
        assessment = damaged(evidence.damage)
    if run.kind == RunKind.IMPORTED:
        assessment = as_imported(assessment)
    evidence.comparison = assessment.comparison.model_dump(mode="json")
    current = change_documents(assessment.pairing)
    if sealed.record:
        current[Document.CURRENT_REPORT] = report_of(run, sealed.record, assessment, evidence.signer)
    with transaction.atomic():
        evidence.save(update_fields=["comparison", "damage"])
        run.documents.filter(path__startswith=Document.CURRENT).delete()
        Document.objects.bulk_create(Document(run=run, path=path, content=data) for path, data in current.items())


def as_imported(assessment: Assessment) -> Assessment:
    comparison = assessment.comparison
    failed = comparison.trust is None and any(check.result == "failed" for check in comparison.checks)
    return replace(assessment, comparison=comparison.model_copy(update={"trust": None if failed else "imported"}))


def _affordable(sealed: Sealed, budget: float) -> Iterator[str]:
    """The files that fit the budget, starting with those on which the verdict rests."""
    expected, adapter = sealed.expected(), sealed.adapter_file()
    first = {*layout.DOCUMENTS, *layout.RESULTS.values()}
    for path in sorted(expected, key=lambda path: (path not in first, expected[path].size)):
        cost = expected[path].size + _finding_cost(sealed, path)
        if path == adapter and cost <= QUICK_ADAPTER_BYTES:
            yield path
        elif cost <= budget:
            budget -= cost
            yield path


def _finding_cost(sealed: Sealed, path: str) -> int:
    if path == layout.LOG:
        return OPENING_BYTES * sealed.run.log_chunks.all()[: QUICK_BYTES // OPENING_BYTES + 1].count()
    attempts = sealed.record.attempts if sealed.record else {}
    return OPENING_BYTES + SEARCHING_BYTES * sum(n for phase, n in attempts.items() if path == layout.TRACES[phase])
