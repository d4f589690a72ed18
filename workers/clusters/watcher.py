"""Submits a cluster's runs, follows their jobs, and ends them. It keeps nothing that a successor could not find."""

import logging
import math
import shutil
import sys
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from uuid import UUID

from django.conf import settings
from django.db import connection
from django.utils import timezone

from recipes.actions.interruptions import end_cluster_run
from runs.actions.clusters import keep_alive, note_answer, observe, take_runs, update_job
from runs.actions.status import end_in_queue
from runs.actions.workers import go_offline
from runs.models import ClusterJob, Run, Worker
from runs.protocol.vocabulary import Status
from runs.queries.clusters import allocation_limit, open_jobs, token_of
from runs.runtimes.clusters.definition import Cluster
from runs.runtimes.clusters.exchange import TICKET_VARIABLE, JobFolder, Ticket
from runs.runtimes.clusters.scheduler import (
    NODE_ARGUMENTS,
    Allocation,
    Rejected,
    Scheduler,
    State,
    Submission,
    Unreachable,
)
from runs.runtimes.folder import Ending
from workers.clusters.carrier import Carrier
from workers.clusters.remains import serve_requests, shelve
from workers.clusters.reports import Reports, run_folder
from workers.host import cache_folder
from workers.node.courier import SILENCE_SECONDS, Courier
from workers.outages import RetriedTask, beat_seconds

POLL_SECONDS = 5
CARRY_SECONDS = 1
COLLECT = "-collect"
COLLECT_SECONDS = 3600
FORGOTTEN = "It no longer knows the job."
logger = logging.getLogger(__name__)


def sees_folder(cluster: Cluster) -> bool:
    """Whether the worker shares the cluster's file system, as any host that submits to Slurm does."""
    return cluster.scheduler == "slurm" or cluster.console_url is None


class Watcher:
    """Several workers may have one for the same cluster. An advisory lock lets one of them work."""

    def __init__(self, cluster: Worker, definition: Cluster, scheduler: Scheduler) -> None:
        self._cluster = cluster
        self._definition = definition
        self._scheduler = scheduler
        self._carrier = Carrier()
        self._woken = threading.Event()
        self._is_leading = False
        # When each job was first seen to be done with, though it held its nodes.
        self._lingering: dict[UUID, float] = {}
        self._forgotten: set[str] = set()

    def wake(self) -> None:
        self._woken.set()

    def watch(self, until: threading.Event) -> None:
        """Jobs go on after this returns, and end on time by themselves."""
        RetriedTask("carry cluster jobs' reports", self._carrier.carry).repeat(CARRY_SECONDS, until)
        RetriedTask("store or remove unstored files", self._serve_unstored).repeat(beat_seconds(POLL_SECONDS), until)
        poll = RetriedTask(f"poll the cluster {self._cluster.name}", self.poll)
        while not until.is_set():
            if not poll.attempt():
                self._carrier.keep(set())
            # However often it is woken, the scheduler gets a rest.
            until.wait(beat_seconds(POLL_SECONDS) / 2)
            self._woken.wait(beat_seconds(POLL_SECONDS) / 2)
            self._woken.clear()
        if self._is_leading:
            RetriedTask("take the cluster offline", partial(go_offline, self._cluster)).attempt()

    def poll(self) -> None:
        if not self._lead():
            self._carrier.keep(set())
            return
        try:
            by_name = defaultdict(list)
            for allocation in self._scheduler.allocations():
                by_name[allocation.name].append(allocation)
        except Unreachable as error:
            note_answer(self._cluster, str(error))
            return
        note_answer(self._cluster, None)
        self._forgotten &= {allocation.id for named in by_name.values() for allocation in named}
        take_runs(self._cluster)
        jobs = list(open_jobs(self._cluster).order_by("run__created_at"))
        self._carrier.keep({job.run_id for job in jobs})
        for job in jobs:
            own, collecting = by_name.pop(job.name, []), by_name.pop(job.name + COLLECT, [])
            self._attempt(f"follow the job {job.name}", partial(self._advance, job, own, collecting))
        self._clear_away([allocation for named in by_name.values() for allocation in named])

    def _serve_unstored(self) -> None:
        if self._is_leading and sees_folder(self._definition):
            serve_requests(self._cluster, self._definition.folder)

    def _lead(self) -> bool:
        """The lock lasts as long as the connection."""
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_try_advisory_lock(%s)", [zlib.crc32(self._cluster.id.bytes)])
            self._is_leading = bool(cursor.fetchone()[0])
        return self._is_leading

    def _attempt(self, what: str, work: Callable[[], object]) -> None:
        """One job's trouble must not hold up the others."""
        try:
            work()
        except (Unreachable, Rejected) as error:
            logger.warning("Could not %s; trying again: %s", what, error)
        except Exception:
            if not connection.is_usable():
                raise
            logger.exception("Could not %s; trying again.", what)

    def _advance(self, job: ClusterJob, own: list[Allocation], collecting: list[Allocation]) -> None:
        if job.job_id is None and not own:
            self._submit(job)
            return
        if job.job_id is None:
            update_job(job, job_id=own[0].id)
        # A submission that was given up may have arrived after all. It can never start the command.
        self._dismiss([each for each in own if each.id != job.job_id])
        allocation = next((each for each in own if each.id == job.job_id), None)
        if job.state in (State.WAITING, State.RUNNING):
            if allocation is None and not self._has_settled(job):
                return
            observe(job, allocation or Allocation(str(job.job_id), job.name, State.EXITED, FORGOTTEN))
        run = keep_alive(job)
        if job.state == State.RUNNING:
            self._follow(job, run)
        elif job.state != State.WAITING:
            self._dismiss([allocation] if allocation else [])
            self._close(job, run, collecting)

    def _has_settled(self, job: ClusterJob) -> bool:
        """Whether a scheduler that took the last submission would list it by now."""
        return not job.submitted_at or timezone.now() - job.submitted_at > timedelta(seconds=2 * settings.LEASE_SECONDS)

    def _submit(self, job: ClusterJob) -> None:
        if not self._has_settled(job):
            return
        update_job(job, submitted_at=timezone.now())
        try:
            update_job(job, job_id=self._scheduler.submit(self._submission(job)), reason="")
        except Rejected as refusal:
            end_in_queue(job.run_id, Status.FAILED, f"The scheduler refused its job: {refusal}")
        except Unreachable as error:
            update_job(job, reason=f"its job may not have arrived, and is being looked for. {error}")

    def _follow(self, job: ClusterJob, run: Run) -> None:
        """Cancels a job that should have left by now."""
        is_over = job.delivered
        if self._definition.console_url is None:
            is_over = self._carrier.follow(job.run_id, partial(self._courier, job)).is_over()
        since = self._lingering.setdefault(job.run_id, time.monotonic()) if is_over or run.stop_requested else math.inf
        patience = SILENCE_SECONDS + (0 if is_over else (run.grace_seconds or 0) + SILENCE_SECONDS)
        if time.monotonic() - since > patience or job.seconds > allocation_limit(run).seconds:
            update_job(job, cancelled=True)
            self._scheduler.cancel(str(job.job_id))

    def _close(self, job: ClusterJob, run: Run, collecting: list[Allocation]) -> None:
        folder = JobFolder(self._ticket(job), token_of(job.run_id))
        # Slurm may have started a job, and forgotten it again, while the worker was away.
        had_nodes = run.started_at or (sees_folder(self._definition) and folder.has_given_up())
        if job.delivered or not had_nodes:
            self._lingering.pop(job.run_id, None)
            if sees_folder(self._definition):
                shelve(run, folder, self._definition.folder)
            end_cluster_run(job)
        elif sees_folder(self._definition):
            self._carrier.finish(job.run_id, partial(self._courier, job), self.wake)
        elif not collecting:
            if self._has_settled(job):
                update_job(job, submitted_at=timezone.now())
                self._scheduler.submit(self._submission(job, collect=True))
        elif collecting[0].state in (State.PREEMPTED, State.NODE_FAILED):
            self._scheduler.forget(collecting[0].id)
        elif collecting[0].has_ended:
            place = run_folder(self._definition.folder, job.run)
            ending = Ending(lost=f"What its job left in {place} could not be collected: {collecting[0].reason}")
            Reports(job).call("finish", ending.model_dump_json().encode())

    def _clear_away(self, strays: list[Allocation]) -> None:
        """The jobs of runs that have ended. One whose run is unknown here may be another console's."""
        by_run = defaultdict(list)
        for each in (each for each in strays if each.id not in self._forgotten):
            with suppress(ValueError):
                by_run[UUID(each.name.removeprefix("heldout-").removesuffix(COLLECT))].append(each)
        ended = Run.with_deleted.filter(pk__in=by_run, ingested_at__isnull=False).only("started_at")
        for run in ended:
            self._attempt(f"remove the job of run {run.id}", partial(self._dismiss, by_run[run.id]))
            if sees_folder(self._definition) and run.started_at is None:
                shutil.rmtree(run_folder(self._definition.folder, run), ignore_errors=True)

    def _dismiss(self, allocations: list[Allocation]) -> None:
        for each in allocations:
            if not each.has_ended:
                self._scheduler.cancel(each.id)
            elif each.id not in self._forgotten:
                self._scheduler.forget(each.id)
                self._forgotten.add(each.id)

    def _ticket(self, job: ClusterJob, *, collect: bool = False) -> Ticket:
        return Ticket(
            run_id=job.run_id,
            folder=run_folder(self._definition.folder, job.run),
            nodes=job.run.specification.nodes,
            console_url=self._definition.console_url,
            seconds=COLLECT_SECONDS if collect else allocation_limit(job.run).seconds,
            collect=collect,
            worker_sees_folder=sees_folder(self._definition),
        )

    def _courier(self, job: ClusterJob) -> Courier:
        return Courier(self._ticket(job), token_of(job.run_id), str(job.job_id), Reports(job))

    def _submission(self, job: ClusterJob, *, collect: bool = False) -> Submission:
        definition, spec, ticket = self._definition, job.run.specification, self._ticket(job, collect=collect)
        shares = max(spec.gpus, 1)
        share_of_memory = definition.memory_mb_per_gpu and definition.memory_mb_per_gpu * shares
        cache = cache_folder(definition.folder, job.run, isolated=definition.isolates_jobs)
        return Submission(
            name=job.name + COLLECT * collect,
            run_id=job.run_id,
            command=[definition.python or sys.executable, *NODE_ARGUMENTS],
            env=definition.env | {TICKET_VARIABLE: ticket.model_dump_json()},
            token=token_of(job.run_id),
            nodes=1 if collect else spec.nodes,
            gpus=0 if collect else spec.gpus,
            cpus=1 if collect else definition.cpus_per_gpu * shares,
            memory_mb=None if collect else share_of_memory,
            seconds=math.ceil(ticket.seconds),
            grace_seconds=spec.grace_seconds,
            folders=[str(ticket.folder), str(cache)],
        )
