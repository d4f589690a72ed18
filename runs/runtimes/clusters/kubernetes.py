"""Kubernetes, through its official client. A job's id is its name, so it cannot be submitted twice."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from runs.runtimes.clusters.definition import KubernetesCluster
from runs.runtimes.clusters.kubernetes_jobs import (
    CAUSE_ANNOTATION,
    CLUSTER_LABEL,
    JOB_LABEL,
    RUN_LABEL,
    Job,
    Json,
    job_of,
    network_policy_of,
)
from runs.runtimes.clusters.scheduler import TOKEN_VARIABLE, Allocation, Rejected, Submission, Unreachable

REQUEST_SECONDS = 30
NOT_FOUND, EXISTS = 404, 409
REFUSED = (400, 403, NOT_FOUND, 413, 422)
MERGE: Json = {"_content_type": "application/merge-patch+json"}


class Kubernetes:
    def __init__(self, name: str, cluster: KubernetesCluster) -> None:
        self._name, self._cluster = name, cluster

    def submit(self, submission: Submission) -> str:
        name, core, batch = submission.name, client.CoreV1Api(self._client), client.BatchV1Api(self._client)
        labels = self._cluster.labels | {CLUSTER_LABEL: self._name, RUN_LABEL: str(submission.run_id)}
        # Whoever may list pods sees their variables, and the operator's may hold a proxy's password.
        variables = {"stringData": submission.env | {TOKEN_VARIABLE: submission.token}}
        secret = {"metadata": {"name": name, "labels": labels}} | variables
        self._call(core.create_namespaced_secret, body=secret, ignore=[EXISTS])
        network, policy = client.NetworkingV1Api(self._client), network_policy_of(submission, labels)
        try:
            self._call(network.create_namespaced_network_policy, body=policy, ignore=[EXISTS])
            job = self._call(
                batch.create_namespaced_job, body=job_of(submission, self._cluster, labels), ignore=[EXISTS]
            )
        except Rejected:
            with suppress(Rejected):
                self._delete_parts(name)
            raise
        if job:
            # For a Job that someone else deletes. Once it exists, nothing may be taken for a refusal.
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"]}
            for patch in (core.patch_namespaced_secret, network.patch_namespaced_network_policy):
                with suppress(Rejected):
                    self._call(patch, name=name, body={"metadata": {"ownerReferences": [owner]}}, **MERGE)
        return name

    def allocations(self) -> list[Allocation]:
        try:
            jobs = self._jobs()
            for job in jobs:
                if cause := job.must_end_for:
                    self._end(job.name, {CAUSE_ANNOTATION: json.dumps([cause.state, cause.reason])})
            refusals = self._refusals() if any(job.lacks_pods for job in jobs) else {}
        except Rejected as error:
            raise Unreachable(str(error)) from None
        return [job.allocation(refusals.get(job.uid, "") if job.lacks_pods else "") for job in jobs]

    def cancel(self, job_id: str) -> None:
        self._end(job_id, {})

    def forget(self, job_id: str) -> None:
        # The Job goes last, since this is repeated only while it is listed.
        self._delete_parts(job_id)
        delete = client.BatchV1Api(self._client).delete_namespaced_job
        self._call(delete, name=job_id, propagation_policy="Background", ignore=[NOT_FOUND])

    def _delete_parts(self, name: str) -> None:
        core, network = client.CoreV1Api(self._client), client.NetworkingV1Api(self._client)
        for delete in (core.delete_namespaced_secret, network.delete_namespaced_network_policy):
            self._call(delete, name=name, ignore=[NOT_FOUND])

    def _end(self, name: str, annotations: dict[str, str]) -> None:
        """A Job that is past its deadline ends its pods and then says when. A deleted one would say nothing."""
        body = {"metadata": {"annotations": annotations}, "spec": {"activeDeadlineSeconds": 1}}
        self._call(
            client.BatchV1Api(self._client).patch_namespaced_job, name=name, body=body, ignore=[NOT_FOUND], **MERGE
        )

    def _jobs(self) -> list[Job]:
        """The pods are read last, so that a Job counts none that they do not show yet."""
        ours: Json = {"label_selector": f"{CLUSTER_LABEL}={self._name}"}
        jobs = self._call(client.BatchV1Api(self._client).list_namespaced_job, **ours)["items"]
        pods = defaultdict(list)
        for pod in self._call(client.CoreV1Api(self._client).list_namespaced_pod, **ours)["items"]:
            pods[pod["metadata"]["labels"].get(JOB_LABEL)].append(pod)
        return [Job(job, pods[job["metadata"]["name"]]) for job in jobs]

    def _refusals(self) -> dict[str, str]:
        """Only an event tells that a namespace's quota or policy refuses a Job's pods."""
        listing = client.CoreV1Api(self._client).list_namespaced_event
        events = self._call(listing, field_selector="involvedObject.kind=Job,reason=FailedCreate")["items"]
        events.sort(key=lambda event: event.get("lastTimestamp") or "")
        return {event["involvedObject"]["uid"]: event["message"] for event in events}

    @cached_property
    def _client(self) -> client.ApiClient:
        """Only the file that the operator named is read: never $KUBECONFIG, ~/.kube or the pod's own account."""
        path, settings = self._cluster.kubeconfig, client.Configuration(host="", retries=0)
        try:
            config.load_kube_config(str(path), self._cluster.context, settings, persist_config=False)
        except Exception as error:  # The library lets through whatever reading a bad file raises.
            # YAML's messages quote the file, which holds keys.
            cause = str(error) if isinstance(error, config.ConfigException | OSError) else "It is not a kubeconfig."
            raise Unreachable(f"{path} cannot be used. {cause}") from None
        if not settings.host:
            raise Unreachable(f"{path} names no server.")
        return client.ApiClient(settings)

    def _call(self, method: Callable[..., Any], ignore: Collection[int] = (), **arguments: Any) -> Json:
        # The library's own models take far longer to build than the answer takes to come.
        options = {"namespace": self._cluster.namespace, "_preload_content": False, "_request_timeout": REQUEST_SECONDS}
        try:
            return dict(json.loads(method(**arguments, **options).data))
        except client.ApiException as error:
            if error.status in ignore:
                return {}
            failure = (Rejected if error.status in REFUSED else Unreachable)(_message(error))
        except (HTTPError, OSError, ValueError) as error:
            failure = Unreachable(f"The API server did not answer: {getattr(error, 'reason', error)}")
        if isinstance(failure, Unreachable):
            # The file is read again, since tokens and certificates are replaced before they expire.
            self.__dict__.pop("_client", None)
        raise failure


def _message(error: client.ApiException) -> str:
    with suppress(TypeError, ValueError, KeyError):
        return str(json.loads(error.body)["message"])
    return f"The API server did not answer: {error.status or ''} {error.reason}"
