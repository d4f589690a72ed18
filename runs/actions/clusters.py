"""What a worker writes about a cluster and its jobs. The bill follows the scheduler's word, and never a job's.

Each write can be repeated safely.
"""

from typing import Any
from uuid import NAMESPACE_URL, uuid5

from django.db import transaction
from django.db.models.functions import Now
from django.utils import timezone

from runs.actions.locks import lock_run
from runs.actions.status import change_status, end_in_queue
from runs.actions.workers import charge, lease_end, record_ending, record_exit, status_of
from runs.models import ClusterJob, Run, Worker
from runs.protocol.text import storable_text
from runs.protocol.vocabulary import LIMIT_REASONS, Status, StopReason
from runs.queries.clusters import allocation_limit
from runs.queries.quotas import lock_quotas, quota_wait
from runs.queries.workers import misfit, queue
from runs.runtimes.clusters.scheduler import Allocation, State
from runs.runtimes.folder import Ending

MAX_REASON_CHARACTERS = 2000


def register_cluster(name: str, **offer: Any) -> Worker:
    identity = uuid5(NAMESPACE_URL, f"heldout:cluster:{name}")
    return Worker.objects.update_or_create(id=identity, defaults={"name": name, **offer})[0]


def note_answer(cluster: Worker, problem: str | None) -> None:
    """A cluster is online while its scheduler answers."""
    beat = {} if problem else {"heartbeat_at": Now()}
    Worker.objects.filter(pk=cluster.pk).update(problem=problem and _sentence(problem), **beat)


@transaction.atomic
def take_runs(cluster: Worker) -> None:
    """They stay queued, and cost nothing, until the scheduler gives them nodes."""
    cluster = Worker.objects.select_for_update(no_key=True).get(pk=cluster.pk)
    room = 0 if cluster.draining else cluster.slots - cluster.runs.filter(released_at=None).count()
    lock_quotas()
    for run in queue(cluster.name):
        if room <= 0:
            break
        if misfit(run, cluster) or quota_wait(run):
            continue
        price = cluster.price_for(run.specification.gpus, run.specification.nodes)
        if Run.objects.filter(pk=run.pk, status=Status.QUEUED).update(worker=cluster, price_per_hour=price):
            ClusterJob.objects.create(run=run)
            room -= 1


def update_job(job: ClusterJob, **columns: Any) -> None:
    ClusterJob.objects.filter(pk=job.pk).update(**columns)
    job.refresh_from_db(fields=list(columns))


@transaction.atomic
def observe(job: ClusterJob, allocation: Allocation) -> None:
    """Starts the run when it has its nodes, and bills it up to now or to the allocation's end."""
    run, now = lock_run(job.run_id), timezone.now()
    if run.ingested_at:
        return
    job.state, job.reason, job.nodes = allocation.state, _sentence(allocation.reason), allocation.nodes or job.nodes
    if run.status == Status.QUEUED and allocation.started_at:
        run.started_at = min(allocation.started_at, now)
        change_status(
            run.id, expect=[Status.QUEUED], to=Status.RUNNING, started_at=run.started_at, lease_expires_at=lease_end()
        )
    if run.started_at and (allocation.ended_at or not allocation.has_ended):
        start = allocation.started_at or run.started_at
        job.seconds = max(((allocation.ended_at or now) - start).total_seconds(), 0)
        job.is_timed = allocation.has_ended
        charge(run, _billed(run, job.seconds))
        run.save(update_fields=["cost"])
    job.save(update_fields=["state", "reason", "nodes", "seconds", "is_timed"])


def _billed(run: Run, seconds: float) -> float:
    """A scheduler that is slow to take its nodes back is not the team's to pay for."""
    return min(seconds, allocation_limit(run).seconds)


@transaction.atomic
def keep_alive(job: ClusterJob, stopping: StopReason | None = None) -> Run:
    """A cluster job goes on while the console is away, so a run that was given up for lost comes back."""
    run = lock_run(job.run_id)
    if run.ingested_at or not run.started_at:
        return run
    Run.objects.filter(pk=run.pk).update(lease_expires_at=lease_end())
    if run.status == Status.LOST:
        status = Status.STOPPING if run.stop_requested else Status.RUNNING
        change_status(run.id, expect=[Status.LOST], to=status, archived_at=None)
    elif stopping in LIMIT_REASONS:
        change_status(run.id, expect=[Status.RUNNING], to=Status.STOPPING, stop_requested=stopping)
    return run


@transaction.atomic
def close_job(job: ClusterJob) -> Run | None:
    """Call once the allocation has ended and all is delivered. Returns the run, unless it had been closed before."""
    run = lock_run(job.run_id)
    if run.ingested_at:
        return None
    reported = job.ending and Ending.model_validate(job.ending)
    seconds = job.seconds if job.is_timed or not reported else max(job.seconds, reported.seconds)
    ending = _outcome(run, job, reported).model_copy(update={"seconds": _billed(run, seconds)})
    if run.started_at:
        record_exit(run.id, ending)
        record_ending(run.id, ending)
    else:
        status, reason = status_of(ending)
        end_in_queue(run.id, status, str(reason))
    return Run.objects.get(pk=run.pk)


def _outcome(run: Run, job: ClusterJob, reported: Ending | None) -> Ending:
    """A job cannot tell why it was signalled or killed. The scheduler can."""
    if reported and (reported.succeeded or reported.stopped in (StopReason.USER, *LIMIT_REASONS)):
        return reported
    code, allowance = reported and reported.exit_code, allocation_limit(run)
    if run.stop_requested:
        return Ending(stopped=StopReason(run.stop_requested), exit_code=code)
    # Slurm also puts a job back in the queue when one of its nodes has died.
    if job.state == State.PREEMPTED and not (reported and reported.lost):
        return Ending(stopped=StopReason.PREEMPTED, exit_code=code)
    if job.state == State.TIMED_OUT or job.seconds >= allowance.seconds:
        return Ending(stopped=allowance.reason, exit_code=code)
    if job.state == State.NODE_FAILED:
        return Ending(
            lost=f"The scheduler reports that a node of its job has failed. It had {job.nodes or 'none'}.",
            exit_code=code,
        )
    if job.state == State.CANCELLED and not job.cancelled:
        return Ending(failure=f"Its job, {job.job_id}, was cancelled at the scheduler.", exit_code=code)
    return reported or Ending(failure=f"Its job ended before the command was started. The scheduler says: {job.reason}")


def _sentence(words: str) -> str:
    return storable_text(words)[:MAX_REASON_CHARACTERS]
