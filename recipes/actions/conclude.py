"""What follows a run's ingestion: its evidence is sealed, and whatever waited for its result gets it."""

import logging
from uuid import UUID

from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now
from pydantic import ValidationError

from recipes.actions.harbor import keep_checked_tasks
from recipes.actions.packages import keep_package
from recipes.actions.sweeps import advance_sweep
from recipes.compile import QUALIFICATION_PATH, QualificationCheck, QualificationReport
from recipes.models import ManagedRun, Qualification, Sweep
from recipes.queries.controls import ControlsSummary, arms_of, controls_of
from recipes.regrade import regrader
from runs.actions.evidence import seal
from runs.actions.evidence.check import quick_check
from runs.actions.ingest.metrics import outline_runs
from runs.actions.launch import wake_workers
from runs.actions.status import end_in_queue
from runs.models import Run
from runs.protocol.vocabulary import UNFINISHED, Status

logger = logging.getLogger(__name__)


# Sealing reads every row and the whole log. Above either of these, no page and no supervisor waits for that.
QUICK_EVENTS = 100_000
QUICK_LOG_BYTES = 1024**3
# A script gets the verdict in the answer that ends its run, unless that would outlast the client's five minutes.
ANSWERED_EVENTS = 2_000_000


def conclude_pending() -> None:
    """Covers the large runs, and every run whose own call to `conclude` was lost to a crash."""
    for run_id in list(_unconcluded().values_list("id", flat=True)):
        try:
            conclude(run_id)
        except Exception:  # One run's broken evidence must not hold up the others.
            logger.exception("Run %s could not be concluded; it will be tried again.", run_id)
    # A lost run is never concluded, so its sweep moves on only here.
    for sweep_id in list(Sweep.objects.filter(decided_at=None).values_list("id", flat=True)):
        try:
            advance_sweep(sweep_id)
        except Exception:
            logger.exception("Sweep %s could not be moved on; it will be tried again.", sweep_id)


def conclude_if_quick(run_id: UUID | str) -> None:
    """Leaves a large run to the reconciler."""
    if _unconcluded().filter(pk=run_id, events_accepted__lte=QUICK_EVENTS, log_size__lte=QUICK_LOG_BYTES).exists():
        conclude(run_id)


def conclude_for_answer(run_id: UUID | str) -> None:
    """Leaves only a huge run to the reconciler."""
    if _unconcluded().filter(pk=run_id, events_accepted__lte=ANSWERED_EVENTS).exists():
        conclude(run_id)


def conclude(run_id: UUID | str) -> None:
    """Does nothing before the run's ingestion has ended, or after its first success."""
    if not _unconcluded().filter(pk=run_id).exists():
        return
    seal(run_id, regrader)
    outline_runs(Run.objects.filter(pk=run_id))
    with transaction.atomic():
        if not _unconcluded().filter(pk=run_id).update(concluded_at=Now()):
            return
        if managed := ManagedRun.objects.filter(run_id=run_id, is_qualification=True).first():
            _settle_qualification(managed)
        elif (run := Run.objects.get(pk=run_id)).checks_tasks:
            keep_checked_tasks(run)
        elif run.installs_package:
            keep_package(run)
    for sweep_id in Sweep.objects.filter(parts__run__id=run_id).values_list("id", flat=True):
        advance_sweep(sweep_id)


def _unconcluded() -> QuerySet[Run]:
    return Run.objects.filter(concluded_at=None, ingested_at__isnull=False).exclude(status__in=UNFINISHED)


def _settle_qualification(managed: ManagedRun) -> None:
    run = managed.run
    # A run that was stopped or lost has shown nothing about the recipe, either way.
    record = _record(managed) if run.status in (Status.SUCCEEDED, Status.FAILED) else None
    if record is None or not record.passed:
        cause = record.failure if record else f"Its qualification run was {run.status}."
        for waiting in run.awaited_by.values_list("id", flat=True):
            end_in_queue(waiting, Status.FAILED, f"The recipe did not qualify, so this run never started. {cause}")
    elif digest := (record.report or {}).get("model_digest"):
        _pin_model_digest(run, digest)
    wake_workers()


def _pin_model_digest(qualification: Run, digest: str) -> None:
    """The runs that waited were planned before a folder's files were known. A resumed one keeps its own digest."""
    for waiting in qualification.awaited_by.filter(status=Status.QUEUED):
        spec = waiting.specification
        pinned = spec.model_copy(update={"job": {"model_digest": digest} | spec.job})
        Run.objects.filter(pk=waiting.pk).update(spec=pinned.model_dump(mode="json"))


def _record(managed: ManagedRun) -> Qualification:
    report = _report_of(managed.run)
    checks = [*(report.checks if report else []), _run_check(managed.run, report)]
    return Qualification.objects.create(
        managed=managed,
        passed=not any(check.blocks for check in checks),
        checks=[check.model_dump() for check in checks],
        report=report and report.model_dump(),
    )


def _report_of(run: Run) -> QualificationReport | None:
    output = run.outputs.filter(path=QUALIFICATION_PATH).first()
    if output is None:
        return None
    try:
        with default_storage.open(output.key) as stored:
            return QualificationReport.model_validate_json(stored.read())
    except (FileNotFoundError, ValidationError):
        return None


def _run_check(run: Run, report: QualificationReport | None) -> QualificationCheck:
    failed = [check["detail"] for check in run.evidence.checks if check["result"] == "failed"]
    if run.status != Status.SUCCEEDED:
        problem = run.reason or "The run failed."
    elif report is None:
        problem = "The run wrote no readable qualification report."
    elif run.evidence.comparison["trust"] != "verified":
        problem = failed[0] if failed else "Its evidence could not be verified."
    else:
        problem = None
    detail = problem or "The run finished, and its saved evidence passed every check."
    return QualificationCheck(name="The evidence checks out", passed=problem is None, detail=detail)


def seal_if_due(run: Run, *, patient: bool = True) -> Run:
    """A script that asks the moment its run has ended gets its evidence. A page does not wait for a large run."""
    if run.ingested_at and not hasattr(run, "evidence"):
        (conclude if patient else conclude_if_quick)(run.id)
        run.refresh_from_db()
    return run


def checked(run: Run, *, patient: bool = True) -> Run:
    """Seals the evidence if that is due, and checks it again before it is shown."""
    quick_check(seal_if_due(run, patient=patient), regrader)
    return run


def checked_controls(run: Run) -> ControlsSummary | None:
    arms = arms_of(run)
    for arm in arms:
        checked(arm.run)
    return controls_of(arms)
