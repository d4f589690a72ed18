"""Registers the operator's clusters as workers, and watches each on a thread."""

import json
import threading
from pathlib import Path

from django.conf import settings

from recipes.runtime import SANDBOX_LABEL, TRAINING_LABEL, samples_with_vllm
from runs.actions.clusters import register_cluster
from runs.models import Worker
from runs.protocol.text import digest_of
from runs.protocol.vocabulary import Runtime
from runs.runtimes.clusters.definition import BadClusters, Cluster, read_clusters
from runs.runtimes.clusters.registry import scheduler_of
from workers.clusters.software import SOFTWARE_LABEL, software_versions
from workers.clusters.watcher import Watcher, sees_folder

# Of this host, and no guide to a cluster's nodes.
HOST_LABELS = ("device", "memory_mb", "dtype", "sampler", SANDBOX_LABEL, TRAINING_LABEL)


class Clusters:
    def __init__(self, labels: dict[str, str], until: threading.Event) -> None:
        try:
            found = [(name, each, scheduler_of(name, each)) for name, each in _definitions().items()]
        except BadClusters as error:
            raise SystemExit(f"Error: HELDOUT_CLUSTERS: {error}") from None
        self._watchers = [Watcher(register(name, each, labels), each, scheduler) for name, each, scheduler in found]
        self._threads = [threading.Thread(target=each.watch, args=[until], daemon=True) for each in self._watchers]
        for thread in self._threads:
            thread.start()

    def wake(self) -> None:
        for watcher in self._watchers:
            watcher.wake()

    def close(self, seconds: float) -> None:
        self.wake()
        for thread in self._threads:
            thread.join(seconds)


def _definitions() -> dict[str, Cluster]:
    definitions = read_clusters(Path(settings.CLUSTERS_FILE)) if settings.CLUSTERS_FILE else {}
    for name, each in definitions.items():
        if sees_folder(each) and not each.folder.is_dir():
            raise BadClusters(f"The worker must see the folder of the cluster {name}, and {each.folder} is none.")
    return definitions


def register(name: str, cluster: Cluster, labels: dict[str, str]) -> Worker:
    gpu = {"name": cluster.gpu_type or "GPU", "memory_mb": cluster.gpu_memory_mb}
    return register_cluster(
        name,
        # The web server needs neither, and an operator may have put a password there.
        cluster=cluster.model_dump(mode="json", exclude={"env", "setup"}),
        price_per_hour=cluster.price_per_gpu_hour,
        slots=cluster.max_jobs,
        gpus=[{"id": str(index), **gpu} for index in range(cluster.gpus_per_node)],
        runtimes=cluster.runtimes,
        folders=sorted(cluster.input_folders),
        labels=_labels(name, cluster, labels),
    )


def _labels(name: str, cluster: Cluster, own: dict[str, str]) -> dict[str, str]:
    """The software is this worker's, and each node checks that it has the same. A recipe qualifies on each cluster."""
    labels = {"device": "cuda" if cluster.gpus_per_node else "cpu"}
    if TRAINING_LABEL not in own:
        return labels
    labels |= {label: value for label, value in own.items() if label not in HOST_LABELS}
    labels |= {SANDBOX_LABEL: "bubblewrap"} if Runtime.BUBBLEWRAP in cluster.runtimes else {}
    labels[SOFTWARE_LABEL] = json.dumps(software_versions())
    sampler = cluster.env.get("HELDOUT_SAMPLER")
    labels[TRAINING_LABEL] = digest_of({"cluster": name, "gpu": cluster.gpu_type, "sampler": sampler, "labels": labels})
    labels["sampler"] = (
        "vllm" if cluster.gpus_per_node and sampler != "in-process" and samples_with_vllm() else "in-process"
    )
    labels["dtype"] = "bfloat16" if cluster.gpus_per_node else "float32"
    return labels | ({"memory_mb": str(cluster.memory_mb_per_gpu)} if cluster.memory_mb_per_gpu else {})
