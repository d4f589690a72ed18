"""A submission as a Kubernetes Job, and what a Job and its pods say of the allocation."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from runs.runtimes.clusters import gather
from runs.runtimes.clusters.definition import KubernetesCluster
from runs.runtimes.clusters.scheduler import (
    JOB_ID_VARIABLE,
    NODE_ADDRESS_VARIABLE,
    NODE_RANK_VARIABLE,
    Allocation,
    State,
    Submission,
)

Json = dict[str, Any]

CLUSTER_LABEL = "heldout/cluster"
RUN_LABEL = "heldout/run"
JOB_LABEL = "batch.kubernetes.io/job-name"
# On a Job that Heldout ends because of what befell one of its pods, which may be gone by the time that it has ended.
CAUSE_ANNOTATION = "heldout/cause"
# The user of Heldout's images.
USER = 10001
GATHER = "gather"
LOST_NODE = ("DeletionByTaintManager", "DeletionByPodGC")


def job_of(submission: Submission, cluster: KubernetesCluster, labels: dict[str, str]) -> Json:
    return {
        "metadata": {"name": submission.name, "labels": labels},
        "spec": {
            "completionMode": "Indexed",
            "completions": submission.nodes,
            "parallelism": submission.nodes,
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": _failure_rules(submission)},
            "template": {
                "metadata": {"labels": labels, "annotations": cluster.annotations},
                "spec": _pod(submission, cluster),
            },
        },
    }


def network_policy_of(submission: Submission, labels: dict[str, str]) -> Json:
    """Only a run's own pods may connect to it, since its rendezvous has no authentication."""
    own = {"podSelector": {"matchLabels": {RUN_LABEL: str(submission.run_id)}}}
    spec = own | {"policyTypes": ["Ingress"], "ingress": [{"from": [own]}]}
    return {"metadata": {"name": submission.name, "labels": labels}, "spec": spec}


def _failure_rules(submission: Submission) -> list[Json]:
    gave_up = {"containerName": GATHER, "operator": "In", "values": [gather.TRY_AGAIN]}
    replace = [{"action": "Ignore", "onExitCodes": gave_up}] if submission.nodes > 1 else []
    return [*replace, {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}]


def _pod(submission: Submission, cluster: KubernetesCluster) -> Json:
    chosen = cluster.pod
    defaults = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    gpu_type = {cluster.gpu_label: cluster.gpu_type} if cluster.gpu_type and submission.gpus else {}
    # The job's process is then not the first, which would have to reap orphans.
    ours = {
        "restartPolicy": "Never",
        "shareProcessNamespace": True,
        # The kubelet counts from before it pulls the image. The Job's own deadline would count the queue too.
        "activeDeadlineSeconds": submission.seconds + cluster.start_seconds,
        "terminationGracePeriodSeconds": submission.grace_seconds,
        "nodeSelector": chosen.get("nodeSelector", {}) | gpu_type,
        "containers": [_container("run", submission.command, submission, cluster)],
        "volumes": [
            {"name": "shared", "persistentVolumeClaim": {"claimName": cluster.volume_claim}},
            # NCCL and data loaders need more than a container's 64 MiB.
            {"name": "memory", "emptyDir": {"medium": "Memory"}},
        ],
    }
    if submission.nodes > 1:
        marks = Path(submission.folders[0], GATHER)
        command = [submission.command[0], "-P", "-m", gather.__name__, str(marks)]
        waiting = _container(GATHER, command, submission, cluster)
        waiting["command"] += [f"$({NODE_RANK_VARIABLE})", str(submission.nodes), str(cluster.start_seconds / 4)]
        apart = {
            "labelSelector": {"matchLabels": {JOB_LABEL: submission.name}},
            "topologyKey": "kubernetes.io/hostname",
        }
        affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
        ours |= {"initContainers": [waiting], "affinity": chosen.get("affinity", {}) | affinity}
    return defaults | chosen | ours


def _container(name: str, command: list[str], submission: Submission, cluster: KubernetesCluster) -> Json:
    limits = {"memory": f"{submission.memory_mb}Mi"} if submission.memory_mb else {}
    if submission.gpus:
        limits |= cluster.resources | {cluster.gpu_resource: str(submission.gpus)}
    from_pod = {
        NODE_RANK_VARIABLE: "metadata.annotations['batch.kubernetes.io/job-completion-index']",
        NODE_ADDRESS_VARIABLE: "status.podIP",
    }
    folders = {Path(folder): False for folder in submission.folders} | dict.fromkeys(
        cluster.input_folders.values(), True
    )
    return {
        "name": name,
        "image": cluster.image,
        # Kubernetes would read $(NAME) as a variable.
        "command": [word.replace("$", "$$") for word in command],
        "envFrom": [{"secretRef": {"name": submission.name}}],
        "env": [
            {"name": JOB_ID_VARIABLE, "value": submission.name},
            *({"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}} for key, path in from_pod.items()),
            # NVIDIA's images would otherwise show a pod that asked for no GPU all those of its node.
            *([] if submission.gpus else [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]),
        ],
        "resources": {"requests": {"cpu": str(submission.cpus)}, "limits": limits},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "memory", "mountPath": "/dev/shm"},
            # Only these parts of the volume, which also holds other teams' runs.
            *(
                {
                    "name": "shared",
                    "mountPath": str(folder),
                    "subPath": str(folder.relative_to(cluster.folder)),
                    "readOnly": read_only,
                }
                for folder, read_only in folders.items()
            ),
        ],
    }


@dataclass(frozen=True)
class Cause:
    state: State
    reason: str


class Pod:
    def __init__(self, pod: Json) -> None:
        self.status: Json = pod["status"]
        self.node: str = pod["spec"].get("nodeName", "")
        # When its grace period ends.
        self.deleted_at = _time(pod["metadata"].get("deletionTimestamp"))
        self.has_ended = self.status["phase"] in ("Succeeded", "Failed")
        self._gather, self._run = (
            _state(self.status.get(key)) for key in ("initContainerStatuses", "containerStatuses")
        )
        self.exit: Json = self._run.get("terminated", {})
        self.started_at = _time((self._run.get("running") or self.exit).get("startedAt"))
        self.gave_up = self._gather.get("terminated", {}).get("exitCode") == gather.TRY_AGAIN

    @property
    def is_abandoned(self) -> bool:
        """Its node is silent, so nothing will confirm that it has ended until that node is back or removed."""
        is_due = self.deleted_at is not None and self.deleted_at <= datetime.now(UTC)
        return is_due and not self.has_ended and not _condition(self.status, "Ready")

    @property
    def waits_for(self) -> str:
        if unplaced := _condition(self.status, "PodScheduled", "False"):
            return str(unplaced.get("message") or unplaced["reason"])
        waiting: Json = self._gather.get("waiting") or self._run.get("waiting") or {}
        return _words(waiting) if waiting.get("reason") != "PodInitializing" else ""

    @property
    def cause(self) -> Cause | None:
        if disruption := _condition(self.status, "DisruptionTarget"):
            is_lost = disruption["reason"] in LOST_NODE
            return Cause(State.NODE_FAILED if is_lost else State.PREEMPTED, _words(disruption))
        if self.status.get("reason") == "DeadlineExceeded":
            if self.started_at:
                return Cause(State.TIMED_OUT, _words(self.status))
            return Cause(State.EXITED, f"a pod did not start before its deadline. {self.waits_for}".strip())
        if self.status["phase"] != "Failed" or self.deleted_at:
            return None
        if self.status.get("reason"):
            # The kubelet would not have it, as when a GPU has just failed.
            return Cause(State.NODE_FAILED, _words(self.status))
        exited = self.exit if self.started_at else self._gather.get("terminated", self.exit)
        return Cause(State.EXITED, f"exit code {exited.get('exitCode')}, {_words(exited)}")


class Job:
    def __init__(self, job: Json, pods: list[Json]) -> None:
        self.name: str = job["metadata"]["name"]
        self.uid: str = job["metadata"]["uid"]
        self._spec, self._status = job["spec"], job["status"]
        self._noted = job["metadata"].get("annotations", {}).get(CAUSE_ANNOTATION)
        self._pods = [pod for pod in map(Pod, pods) if not pod.gave_up]
        self._started_at = min((pod.started_at for pod in self._pods if pod.started_at), default=None)
        self._finish = _condition(self._status, "Complete") or _condition(self._status, "Failed")
        # Only Heldout sets a deadline on the Job, and only to end it.
        self._is_told_to_end = "activeDeadlineSeconds" in self._spec

    @property
    def lacks_pods(self) -> bool:
        return not (self._finish or self._started_at) and len(self._pods) < self._spec["completions"]

    @property
    def must_end_for(self) -> Cause | None:
        """Kubernetes leaves the others of a lost pod running, and starts a Job that was suspended again."""
        if self._is_told_to_end or self._finish:
            return None
        if self._spec.get("suspend") and self._started_at:
            return Cause(State.PREEMPTED, "the Job was suspended")
        causes = (pod.cause for pod in self._pods if not pod.has_ended)
        return next((cause for cause in causes if cause and cause.state == State.NODE_FAILED), None)

    def allocation(self, refusal: str = "") -> Allocation:
        """`refusal` is why its pods could not be created."""
        nodes = ",".join(sorted({pod.node for pod in self._pods if pod.started_at}))
        if self._has_ended():
            cause = self._cause()
            return Allocation(self.name, self.name, cause.state, cause.reason, self._started_at, self._end(), nodes)
        if self._started_at or self._status.get("succeeded") or self._status.get("failed"):
            return Allocation(self.name, self.name, State.RUNNING, "", self._started_at, None, nodes)
        suspended = "The Job is suspended until its queue admits it" if self._spec.get("suspend") else ""
        reasons = (suspended, refusal, *(pod.waits_for for pod in self._pods))
        return Allocation(self.name, self.name, State.WAITING, next(filter(None, reasons), ""))

    def _has_ended(self) -> bool:
        left = [pod for pod in self._pods if not pod.has_ended]
        if left:
            return self._is_told_to_end and all(pod.is_abandoned for pod in left)
        # A suspended Job's deadline does not run.
        return bool(self._finish or (self._is_told_to_end and self._spec.get("suspend")))

    def _cause(self) -> Cause:
        if self._noted:
            state, reason = json.loads(self._noted)
            return Cause(State(state), reason)
        why = self._finish or {}
        if self._is_told_to_end and why.get("reason", "DeadlineExceeded") == "DeadlineExceeded":
            return Cause(State.CANCELLED, "")
        # When one pod fails, the others are ended and may fail too.
        if causes := sorted(
            (pod.cause for pod in self._pods if pod.cause), key=lambda each: each.state == State.EXITED
        ):
            return causes[0]
        if sum(not pod.deleted_at for pod in self._pods) < self._spec["completions"]:
            return Cause(State.PREEMPTED, "a pod was evicted or deleted")
        return Cause(State.EXITED, "")

    def _end(self) -> datetime | None:
        ends = [pod.deleted_at if pod.is_abandoned else _time(pod.exit.get("finishedAt")) for pod in self._pods]
        if self._finish and (len(ends) < self._spec["completions"] or not all(ends)):
            # The Job finishes when the last of its pods has gone.
            return _time(self._finish["lastTransitionTime"])
        return max(filter(None, ends), default=None)


def _condition(status: Json, kind: str, value: str = "True") -> Json | None:
    return next(
        (each for each in status.get("conditions", []) if (each["type"], each["status"]) == (kind, value)), None
    )


def _state(statuses: list[Json] | None) -> Json:
    """Admission may have added containers of its own."""
    return next((each.get("state", {}) for each in statuses or [] if each["name"] in (GATHER, "run")), {})


def _words(part: Json) -> str:
    return ": ".join(filter(None, (part.get("reason"), part.get("message", "").strip())))


def _time(text: str | None) -> datetime | None:
    # A container that could not be started is said to have started in 1970.
    return datetime.fromisoformat(text) if text and not text.startswith("1970") else None
