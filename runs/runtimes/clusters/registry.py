"""The adapter for a cluster's scheduler."""

from runs.runtimes.clusters.definition import Cluster
from runs.runtimes.clusters.scheduler import Scheduler
from runs.runtimes.clusters.slurm import Slurm


def scheduler_of(name: str, cluster: Cluster) -> Scheduler:
    return Slurm(name, cluster)
