"""Clusters: what they refuse, their open jobs, and a job's token."""

from uuid import UUID

from django.db.models import QuerySet
from django.utils.crypto import constant_time_compare, salted_hmac

from runs.models import ClusterJob, Run, Worker
from runs.protocol.spec import RunSpec, seconds_bought
from runs.protocol.vocabulary import Runtime, Status, StopReason
from runs.runtimes.clusters.scheduler import NEVER_BRIEFED
from runs.runtimes.folder import Deadline
from teams.refusals import Refused

# Schedulers count a deadline in fields of their own, and no allocation lasts this long.
LONGEST_SECONDS = 360 * 24 * 3600


def clusters() -> QuerySet[Worker]:
    return Worker.objects.filter(cluster__isnull=False).order_by("name")


def find_cluster(name: str | None) -> Worker | None:
    return clusters().filter(name=name).first() if name else None


def unknown_cluster(name: str) -> Refused:
    known = ", ".join(clusters().values_list("name", flat=True))
    others = f"The clusters are {known}." if known else "The operator has defined none."
    return Refused(f"There is no cluster {name!r}. {others}", "cluster")


def placement_problems(spec: RunSpec) -> list[Refused]:
    """Why the cluster could never execute the run."""
    if spec.cluster is None:
        return []
    if (cluster := find_cluster(spec.cluster)) is None:
        return [unknown_cluster(spec.cluster)]
    name, limits, problems = cluster.name, cluster.definition, []
    if spec.nodes > limits.max_nodes:
        problems.append(Refused(f"A run on {name} may have at most {limits.max_nodes:,} nodes.", "nodes"))
    if spec.gpus > limits.gpus_per_node:
        problems.append(Refused(f"GPUs count for each node, and a node of {name} has {limits.gpus_per_node}.", "gpus"))
    if spec.runtime not in limits.runtimes:
        problems.append(
            Refused(f"{name} has no {spec.runtime} runtime, only {' and '.join(limits.runtimes)}.", "runtime")
        )
    elif spec.nodes > 1 and spec.runtime != Runtime.PROCESS:
        problems.append(Refused("A sandbox cannot reach other nodes, so several need the process runtime.", "nodes"))
    for folder in {item.folder for item in spec.inputs if item.folder} - limits.input_folders.keys():
        problems.append(Refused(f"{name} has no folder {folder!r}.", "inputs"))
    if spec.endpoints:
        sentence = f"A cluster job holds no endpoint's key, so it cannot call {spec.endpoints[0].name}."
        problems.append(Refused(f"{sentence} Use a model from the hub in its place, or run on a worker.", "cluster"))
    return problems


def open_jobs(cluster: Worker) -> QuerySet[ClusterJob]:
    return ClusterJob.objects.filter(run__worker=cluster, run__ingested_at=None).select_related("run")


def successor_of(run: Run) -> UUID | None:
    if run.status != Status.LOST and run.reason not in (StopReason.PREEMPTED, NEVER_BRIEFED):
        return None
    return ClusterJob.objects.filter(run=run).values_list("successor", flat=True).first()


def allocation_limit(run: Run) -> Deadline:
    """How long the run may hold its nodes, and the limit that says so."""
    bought = (
        seconds_bought(run.spending_limit, run.price_per_hour) if run.spending_limit and run.price_per_hour else None
    )
    ends = {
        StopReason.SPENDING_LIMIT: bought,
        StopReason.TIME_LIMIT: min(run.time_limit or LONGEST_SECONDS, LONGEST_SECONDS),
    }
    seconds, reason = min((end, why) for why, end in ends.items() if end is not None)
    return Deadline(seconds=seconds, reason=reason)


def token_of(run_id: UUID) -> str:
    """It is stored nowhere, and opens nothing but the job's own reports, until those are complete."""
    return salted_hmac("heldout.cluster-job", str(run_id), algorithm="sha256").hexdigest()


def job_with_token(run_id: UUID, token: str) -> ClusterJob | None:
    if not constant_time_compare(token, token_of(run_id)):
        return None
    return ClusterJob.objects.filter(run_id=run_id, run__ingested_at=None).first()
