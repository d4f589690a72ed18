"""Ends a cluster's run, and resumes a recipe that lost its nodes, within what is left of its limits."""

from decimal import Decimal
from math import ceil

from django.db import transaction

from recipes.actions.conclude import conclude_if_quick
from recipes.models import ManagedRun
from recipes.plans.resume import INHERITED, KEPT_BY_MANAGED, handed_on_by
from runs.actions.clusters import close_job
from runs.actions.launch import wake_workers
from runs.models import ClusterJob, Run
from runs.protocol.spec import money_text
from runs.protocol.vocabulary import RunKind, Status, StopReason
from runs.queries.workers import limit_problem
from runs.runtimes.clusters.scheduler import NEVER_BRIEFED
from teams.actions.audit import record_for_team
from teams.models import Team

# A job that takes its node down each time, or whose nodes cannot reach the console, must not go round the cluster.
MOST_LOSSES_IN_A_ROW = 3


def end_cluster_run(job: ClusterJob) -> None:
    """In one transaction, so that no other launch can take the money, and no sweep is decided without the run."""
    with transaction.atomic():
        Team.objects.select_for_update(no_key=True).get(pk=job.run.team_id)
        run = close_job(job)
        if run and _was_interrupted(run) and (successor := _successor(run)):
            _save(successor, run)
    conclude_if_quick(job.run_id)


def _was_interrupted(run: Run) -> bool:
    if run.kind != RunKind.MANAGED or (run.managed.sweep and _has_moved_on(run.managed)):
        return False
    if run.status == Status.STOPPED:
        return run.reason == StopReason.PREEMPTED
    losses, earlier = 0, run
    while earlier and (earlier.status == Status.LOST or earlier.reason == NEVER_BRIEFED):
        losses, earlier = losses + 1, earlier.parent  # type: ignore[assignment]
    return 0 < losses < MOST_LOSSES_IN_A_ROW


def _has_moved_on(part: ManagedRun) -> bool:
    return bool(part.sweep and part.sweep.decided_at) and part.job.settings.sweep != "winner"


def _successor(parent: Run) -> Run | None:
    """None if too little is left. A run that saves no checkpoint starts afresh."""
    assert parent.spending_limit is not None and parent.worker
    run = Run(parent=parent, **{name: getattr(parent, name) for name in (*INHERITED, "team", "created_by", "notes")})
    run.spending_limit = parent.spending_limit - (parent.cost or 0)
    if parent.time_limit and parent.started_at and parent.finished_at:
        run.time_limit = parent.time_limit - ceil((parent.finished_at - parent.started_at).total_seconds())
    job, spec = parent.managed.job, parent.specification
    if job.trains and not job.qualification and (saved := handed_on_by(parent)):
        run.spec = spec.model_copy(update={"resume": saved}).model_dump(mode="json")
    run.cost, run.grace_seconds = Decimal(0), spec.grace_seconds
    has_time = run.time_limit is None or run.time_limit >= spec.shortest_seconds
    return run if run.spending_limit > 0 and has_time and not limit_problem(run, parent.worker) else None


def _save(run: Run, parent: Run) -> None:
    assert run.spending_limit
    run.save(force_insert=True)
    kept = (*KEPT_BY_MANAGED, "runtime_digest", "is_qualification")
    ManagedRun.objects.create(run=run, **{name: getattr(parent.managed, name) for name in kept})
    ClusterJob.objects.filter(run=parent).update(successor=run)
    parent.awaited_by.filter(status=Status.QUEUED).update(waits_for=run)
    record_for_team(run.team, "run.resume", run.id, name=run.name, spending_limit=money_text(run.spending_limit))
    wake_workers()
