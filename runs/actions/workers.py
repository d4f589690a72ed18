"""What workers and their supervisors write, from a worker's registration to the end of a run.

Each write can be repeated safely. Leases use the database's clock, so that hosts need not agree on the time.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import ROUND_DOWN, Decimal
from typing import Any
from uuid import NAMESPACE_URL, UUID, uuid5

from django.conf import settings
from django.db import transaction
from django.db.models import Expression
from django.db.models.functions import Now
from django.utils import timezone

from runs.actions.ingest import ingest_locked, lock_open_run
from runs.actions.launch import wake_workers
from runs.actions.locks import lock_run
from runs.actions.outputs import (
    settle_outputs,
)
from runs.actions.status import change_status
from runs.models import Charge, Run, Worker
from runs.protocol.spec import cost_of
from runs.protocol.text import storable
from runs.protocol.vocabulary import EXECUTING, Status, StopReason
from runs.queries.quotas import lock_quotas, quota_wait
from runs.queries.workers import free_gpu_ids, misfit, queue
from runs.runtimes.folder import START_SECONDS, Ending
from teams.access import require_operator
from teams.actions.audit import record
from teams.models import Membership

LEASE_EXPIRED = "Its worker stopped reporting, so the console cannot tell what became of the job."

MILLISECOND = Decimal("0.001")


def register_worker(name: str, **offer: Any) -> Worker:
    """A worker that returns under its name gets back its runs, and stays draining if it was."""
    identity = uuid5(NAMESPACE_URL, f"heldout:worker:{name}")
    return Worker.objects.update_or_create(id=identity, defaults={"name": name, **offer})[0]


def heartbeat(worker: Worker) -> None:
    Worker.objects.filter(pk=worker.pk).update(heartbeat_at=Now())


def change_offer(worker: Worker, **offer: Any) -> None:
    if any(getattr(worker, name) != value for name, value in offer.items()):
        Worker.objects.filter(pk=worker.pk).update(**offer)
        worker.refresh_from_db(fields=list(offer))


def go_offline(worker: Worker) -> None:
    Worker.objects.filter(pk=worker.pk).update(heartbeat_at=None)


@transaction.atomic
def set_draining(member: Membership, worker: Worker, draining: bool) -> None:
    """A draining worker finishes its runs and claims no more."""
    require_operator(member)
    worker.draining = draining
    worker.save(update_fields=["draining"])
    record(member, "worker.drain" if draining else "worker.undrain", worker.name)
    wake_workers()


@transaction.atomic
def claim_run(worker: Worker) -> Run | None:
    """The oldest queued run that fits now. Nothing ever returns to the queue, so a run is claimed at most once."""
    # The lock makes counting the free slots and GPUs, and taking them, one step.
    worker = Worker.objects.select_for_update(no_key=True).get(pk=worker.pk)
    if worker.draining or worker.runs.filter(released_at=None).count() >= worker.slots:
        return None
    free = free_gpu_ids(worker)
    lock_quotas()
    for candidate in queue(None):
        if misfit(candidate, worker) or quota_wait(candidate):
            continue
        if candidate.specification.gpus > len(free):
            # The free GPUs are kept for it, or a stream of smaller runs could overtake it for ever.
            free = []
            continue
        unclaimed = Run.objects.filter(pk=candidate.pk, status=Status.QUEUED)
        if run := unclaimed.select_for_update(skip_locked=True, no_key=True).first():
            return _take(run, worker, free[: run.specification.gpus])
    return None


def _take(run: Run, worker: Worker, gpu_ids: list[str]) -> Run:
    change_status(
        run.id,
        expect=[Status.QUEUED],
        to=Status.RUNNING,
        worker=worker,
        gpu_ids=gpu_ids,
        price_per_hour=worker.price_for(len(gpu_ids)),
        started_at=timezone.now(),
        lease_expires_at=lease_end(extra_seconds=START_SECONDS),
    )
    return Run.objects.select_related("team").get(pk=run.pk)


def lease_end(extra_seconds: float = 0) -> Expression:
    return Now() + timedelta(seconds=settings.LEASE_SECONDS + extra_seconds)


def orders_of(run_id: UUID) -> tuple[object, ...]:
    """The columns whose changes a supervisor must act on."""
    return Run.with_deleted.values_list("status", "stop_requested", "spending_limit", "time_limit").get(pk=run_id)


@transaction.atomic
def renew(run_id: UUID, seconds: float, stopping: StopReason | None = None) -> Run:
    """Extend the lease and bill the time so far. The run comes back with its status, stop request and limits."""
    run = lock_run(run_id)
    if run.released_at is None:
        charge(run, seconds)
    Run.with_deleted.filter(pk=run_id).update(cost=run.cost, lease_expires_at=lease_end())
    if stopping and run.status == Status.RUNNING:
        change_status(run_id, expect=[Status.RUNNING], to=Status.STOPPING, stop_requested=stopping)
    return run


@transaction.atomic
def mark_expired_lost(now: datetime) -> list[UUID]:
    """Their slots and money stay held, because their processes may still exist."""
    expired = Run.objects.filter(
        status__in=EXECUTING, concluded_at=None, worker__isnull=False, lease_expires_at__lt=now
    )
    # A locked row is being written by its supervisor, which is therefore alive.
    run_ids = list(expired.select_for_update(skip_locked=True, no_key=True).values_list("id", flat=True))
    for run_id in run_ids:
        change_status(run_id, expect=EXECUTING, to=Status.LOST, reason=LEASE_EXPIRED)
    return run_ids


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


@transaction.atomic
def record_exit(run_id: UUID, ending: Ending) -> None:
    """Settle the bill, and free the slot, the GPUs and the reserved money."""
    run = lock_run(run_id)
    charge(run, ending.seconds)
    run.released_at = run.released_at or Now()
    run.save(update_fields=["cost", "released_at"])
    wake_workers()


@transaction.atomic
def record_ending(run_id: UUID, ending: Ending) -> None:
    """The final status comes last, so that whoever sees it also finds every event and output."""
    run = lock_open_run(run_id)
    status, reason = status_of(ending)
    settle_outputs(run_id, status, ending.exit_code)
    # A run that was given up for lost, but had ended by itself meanwhile, gets the status that is true.
    change_status(
        run_id,
        expect=[*EXECUTING, Status.LOST],
        to=status,
        reason=reason,
        exit_code=ending.exit_code,
        finished_at=run.started_at and run.started_at + timedelta(seconds=ending.seconds),
        ingested_at=Now(),
        delivered=run.delivered | {"ending": True},
    )


def was_released_by_owner(run_id: UUID) -> bool:
    """Tells an owner's release from a `record_ending` whose commit was never acknowledged."""
    return Run.objects.filter(pk=run_id, ingested_at__isnull=False).exclude(delivered__has_key="ending").exists()


def status_of(ending: Ending) -> tuple[Status, str | None]:
    causes = {Status.LOST: ending.lost, Status.FAILED: ending.failure, Status.STOPPED: ending.stopped}
    return next(((status, cause) for status, cause in causes.items() if cause), (Status.SUCCEEDED, None))


def charge(run: Run, seconds: float) -> None:
    """Set the run's cost and charges to `seconds` since its claim. The caller holds the run's lock, and saves it."""
    assert run.started_at and run.price_per_hour is not None
    price, total = run.price_per_hour, Decimal(seconds).quantize(MILLISECOND, ROUND_DOWN)
    charges = [
        # The difference of two running totals, so that rounding never makes the months disagree with the cost.
        Charge(
            run=run,
            worker_id=run.worker_id,
            month=month,
            seconds=end - start,
            price_per_hour=price,
            amount=cost_of(end, price) - cost_of(start, price),
        )
        for month, start, end in _months(run.started_at, total)
    ]
    Charge.objects.bulk_create(
        charges, update_conflicts=True, unique_fields=["run", "month", "endpoint"], update_fields=["seconds", "amount"]
    )
    before, run.cost = run.cost, cost_of(total, price) + run.token_cost
    if before and run.cost < before:
        run.charges.filter(endpoint="", month__gt=charges[-1].month).delete()


def _months(started_at: datetime, total: Decimal) -> Iterator[tuple[date, Decimal, Decimal]]:
    """Each calendar month, with the seconds since the claim at which its share starts and ends."""
    month, start = started_at.astimezone(UTC).date().replace(day=1), Decimal(0)
    while True:
        following = (month + timedelta(days=31)).replace(day=1)
        until = datetime(following.year, following.month, 1, tzinfo=UTC) - started_at
        end = min(total, until // timedelta(milliseconds=1) * MILLISECOND)
        yield month, start, end
        if end == total:
            return
        month, start = following, end
