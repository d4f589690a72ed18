"""The adapter for a cluster's scheduler."""

from runs.runtimes.clusters.definition import BadClusters, Cluster, SlurmCluster
from runs.runtimes.clusters.scheduler import Scheduler
from runs.runtimes.clusters.slurm import Slurm


def scheduler_of(name: str, cluster: Cluster) -> Scheduler:
    if isinstance(cluster, SlurmCluster):
        return Slurm(cluster)
    try:
        from runs.runtimes.clusters.kubernetes import Kubernetes
    except ModuleNotFoundError:
        raise BadClusters(f"The cluster {name} needs Heldout's `kubernetes` extra on this worker.") from None
    return Kubernetes(name, cluster)
