"""Workers, the queue, and why a run is still waiting."""

from datetime import timedelta
from decimal import Decimal

from django.conf import settings
from django.db.models import (
    Aggregate,
    BooleanField,
    Count,
    ExpressionWrapper,
    Min,
    OuterRef,
    Q,
    QuerySet,
    Subquery,
    Sum,
    Value,
)
from django.db.models.fields.json import KT
from django.db.models.functions import Coalesce, Now

from runs.models import Run, Worker
from runs.protocol.spec import RunSpec, cost_of, money_text, seconds_bought
from runs.protocol.vocabulary import Runtime, Status
from runs.queries.quotas import gpu_count, quota_wait
from teams.refusals import Refused

HOW_TO_OFFER = {
    Runtime.DOCKER: "A worker offers it when started with DOCKER_HOST, usually unix:///var/run/docker.sock.",
    Runtime.BUBBLEWRAP: "A worker offers it when started on a host where bwrap is installed and can make namespaces.",
}


def _is_online() -> Q:
    return Q(heartbeat_at__gt=Now() - timedelta(seconds=settings.LEASE_SECONDS))


def online_workers(cluster: str | None = None) -> QuerySet[Worker]:
    """The hosts, or else that cluster."""
    named = Q(cluster__isnull=False, name=cluster) if cluster else Q(cluster__isnull=True)
    return Worker.objects.filter(_is_online(), named).order_by("created_at")


def workers_with_load() -> QuerySet[Worker]:
    """Every worker, with `online` and `busy_slots`."""
    return Worker.objects.annotate(
        online=Coalesce(ExpressionWrapper(_is_online(), BooleanField()), False),
        busy_slots=Count("runs", filter=Q(runs__released_at=None)),
    ).order_by("-online", "name")


def clusters_with_use() -> QuerySet[Worker]:
    """Each with `online`, and what all teams' runs hold and ask for there."""
    held = Run.objects.filter(released_at=None, worker=OuterRef("pk"))
    running, waiting = held.exclude(status=Status.QUEUED), held.filter(status=Status.QUEUED)
    queued = Run.objects.filter(status=Status.QUEUED, concluded_at=None, worker=None)
    unsubmitted = queued.alias(cluster=KT("spec__cluster")).filter(cluster=OuterRef("name"))
    return (
        Worker.objects.filter(cluster__isnull=False)
        .annotate(
            online=Coalesce(ExpressionWrapper(_is_online(), BooleanField()), False),
            running_runs=_over(running, Count("id")),
            running_gpus=_over(running, Sum(gpu_count(), default=0)),
            cost_per_hour=_over(running, Sum("price_per_hour", default=0)),
            waiting_runs=_over(waiting, Count("id")),
            waiting_gpus=_over(waiting, Sum(gpu_count(), default=0)),
            waiting_since=_over(waiting, Min("created_at")),
            unsubmitted_runs=_over(unsubmitted, Count("id")),
        )
        .order_by("-online", "name")
    )


def _over(runs: QuerySet[Run], total: Aggregate) -> Subquery:
    """Grouping by a constant gives one row, also for no runs."""
    return Subquery(runs.annotate(all=Value(1)).values("all").annotate(total=total).values("total"))


def queue(cluster: str | None) -> QuerySet[Run]:
    """The runs that wait only for a host, or else to be submitted to that cluster, oldest first."""
    placed = Q(spec__cluster=cluster) if cluster else ~Q(spec__has_key="cluster")
    ready = Q(waits_for=None) | Q(waits_for__concluded_at__isnull=False)
    waiting = Run.objects.filter(status=Status.QUEUED, worker=None, held_for=None, concluded_at=None)
    return waiting.filter(ready, placed).order_by("created_at")


def free_gpu_ids(worker: Worker) -> list[str]:
    taken = {gpu for ids in worker.runs.filter(released_at=None).values_list("gpu_ids", flat=True) for gpu in ids}
    return [gpu["id"] for gpu in worker.gpus if gpu["id"] not in taken]


def lacks(spec: RunSpec, worker: Worker) -> str | None:
    """What the worker lacks for the specification, as a noun phrase."""
    if worker.cluster and spec.nodes > worker.cluster["max_nodes"]:
        return f"{spec.nodes} nodes"
    for runtime in (spec.runtime, spec.rollout_runtime):
        if runtime and runtime not in worker.runtimes:
            return f"the {runtime} runtime"
    if spec.gpus > len(worker.gpus):
        return "a GPU" if spec.gpus == 1 else f"{spec.gpus} GPUs"
    for folder in (item.folder for item in spec.inputs):
        if folder and folder not in worker.folders:
            return f"the folder {folder!r}"
    for label, value in spec.requires.items():
        if worker.labels.get(label) != value:
            return f"the {label}" if label.startswith("harness ") else f"the {label} runtime {value[:12]}"
    return None


def limit_problem(run: Run, worker: Worker, launch_limit: Decimal | None = None) -> Refused | None:
    """Why the run's limits could not be kept at this worker's price. It may have only a share of `launch_limit`."""
    spec = run.specification
    grace, needed, price = spec.grace_seconds, spec.shortest_seconds, worker.price_for(spec.gpus, spec.nodes)
    bought = seconds_bought(run.spending_limit, price) if run.spending_limit else None
    if bought is None and run.time_limit is None:
        what = f"{'Cluster' if worker.cluster else 'Worker'} {worker.name}"
        return Refused(f"{what} is free, so money cannot stop a run there. Set a time limit.", "time_limit")
    longest = min(seconds for seconds in (bought, run.time_limit) if seconds is not None)
    if (hours := (worker.cluster or {}).get("max_job_hours")) and longest > hours * 3600:
        sentence = f"These limits allow {longest / 3600:,.1f} hours, and a job on {worker.name} may last at most"
        return Refused(f"{sentence} {hours:g} hours. Set a time limit within that.", "time_limit")
    if run.spending_limit and bought is not None and bought < needed:
        shares = (launch_limit or run.spending_limit) / run.spending_limit
        least = money_text(cost_of((needed + 1) * shares, price))
        buyer = "this limit leaves one of the launch's runs" if shares > 1 else "this limit buys"
        return Refused(
            f"At ${money_text(price)} an hour {buyer} {bought:.1f} seconds, too few for a "
            f"grace period of {grace} seconds. Allow at least ${least}, or shorten the grace period.",
            "spending_limit",
        )
    return None


def misfit(run: Run, worker: Worker) -> str | None:
    """Why this worker can never execute the run, however idle it is."""
    if missing := lacks(run.specification, worker):
        advice = None if run.specification.runtime in worker.runtimes else HOW_TO_OFFER.get(run.specification.runtime)
        return " ".join(filter(None, (f"Waiting for a worker with {missing}.", advice)))
    problem = limit_problem(run, worker)
    return f"Waiting for a worker whose price suits the limits. {problem.message}" if problem else None


def waiting_for(run: Run) -> str | None:
    """What keeps a queued run from starting."""
    if run.status != Status.QUEUED:
        return None
    if run.waits_for and not run.waits_for.concluded_at:
        return "Waiting for the recipe's qualification run to pass."
    if run.held_for:
        return run.held_for
    if over_quota := quota_wait(run):
        return over_quota
    if cluster := run.specification.cluster:
        return _waiting_on(cluster, run)
    workers = list(online_workers())
    if not workers:
        return "Waiting for a worker to come online."
    fitting = [worker for worker in workers if not misfit(run, worker)]
    return _waiting_among(run, fitting) if fitting else misfit(run, workers[0])


def _waiting_on(name: str, run: Run) -> str:
    if (cluster := online_workers(name).first()) is None:
        problem = Worker.objects.filter(name=name, cluster__isnull=False).values_list("problem", flat=True).first()
        return f"Waiting for the cluster {name} to come online. {problem or 'No worker is serving it.'}"
    if job := getattr(run, "cluster_job", None):
        what = f"Waiting in the queue of {name}, as job {job.job_id}" if job.job_id else f"Being submitted to {name}"
        return f"{what}: {job.reason.rstrip('.')}." if job.reason else f"{what}."
    if cluster.draining:
        return f"Waiting for the cluster {name}, which is draining."
    if cluster.runs.filter(released_at=None).count() >= cluster.slots:
        return f"Waiting for its turn: {name} takes {cluster.slots:,} of Heldout's jobs at once."
    return misfit(run, cluster) or f"Waiting to be submitted to {name}."


def _waiting_among(run: Run, fitting: list[Worker]) -> str:
    taking = [worker for worker in fitting if not worker.draining]
    if not taking:
        return "Waiting for a worker: every one that fits is draining."
    with_slot = [worker for worker in taking if worker.runs.filter(released_at=None).count() < worker.slots]
    if not with_slot:
        return "Waiting for a free slot."
    gpus = run.specification.gpus
    with_gpus = [worker for worker in with_slot if len(free_gpu_ids(worker)) >= gpus]
    if not with_gpus:
        return "Waiting for a free GPU." if gpus == 1 else f"Waiting for {gpus} free GPUs on one worker."
    if gpus and all(_keeps_gpus_from(run, worker) for worker in with_gpus):
        return "Waiting for its turn: the free GPUs are kept for an earlier run that needs more of them."
    return "Waiting for a worker to claim it."


def _keeps_gpus_from(run: Run, worker: Worker) -> bool:
    # A run that is only planned has no time of creation yet.
    earlier = queue(None).filter(created_at__lt=run.created_at or Now(), spec__gpus__gt=len(free_gpu_ids(worker)))
    return any(not (misfit(each, worker) or quota_wait(each)) for each in earlier)
