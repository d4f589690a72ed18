"""A Kubernetes of the tests' own, on loopback: real etcd, API server, controllers and scheduler, and stand-in nodes.

Its programs get an empty home and environment, and every client is given this API server's address and no other.
"""

import contextlib
import json
import os
import secrets
import shutil
import ssl
import subprocess
import sys
from importlib.util import find_spec

import httpx
import pytest
import yaml

from console.services.servers import Endpoint
from runs.runtimes.environment import CERTIFICATES, DOWNLOADS, inherited
from scripts import install_packages
from scripts.install_programs import TOOLS, conda_create
from tests.acceptance.clusters.stand_in_node import GPU_TYPE, RunningPod, StandInNode
from tests.support.commands import ROOT
from tests.support.waiting import wait_until

PROGRAMS = TOOLS / "kubernetes" / "bin"
PACKAGES = ("kubernetes-server=1.34", "kubernetes-helm", "etcd")
NAMESPACE = "training"
JOBS, PODS = f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs", f"/api/v1/namespaces/{NAMESPACE}/pods"
POLICIES = f"/apis/networking.k8s.io/v1/namespaces/{NAMESPACE}/networkpolicies"
CONTROLLERS = (
    "job,deployment,replicaset,statefulset,garbagecollector,podgc,nodelifecycle,taint-eviction-controller,"
    "serviceaccount,resourcequota,persistentvolume-binder,pvc-protection,pv-protection"
)
CHART_VALUES = {
    "images": {"web": "heldout-web", "worker": "heldout-worker"},
    "publicUrl": "http://127.0.0.1",
    "existingSecret": "heldout",
    "storage": {"existingClaim": "storage"},
}


def install():
    if not find_spec("kubernetes"):
        install_packages.main(["kubernetes"])
    assert (PROGRAMS / "helm").exists() or conda_create(PROGRAMS.parent, *PACKAGES), "These tests need micromamba."


class KubernetesCluster:
    name = "kubernetes"
    worker_env = {}

    def __init__(self, folder, pod_class=RunningPod):
        self.folder, self.pod_class, self.processes, self.nodes = folder, pod_class, {}, []
        self.certificate, self.shared = folder / "certificates" / "apiserver.crt", folder / "shared"
        self.port, self._token = Endpoint.free("127.0.0.1", 0).port, secrets.token_hex()
        self.url = f"https://127.0.0.1:{self.port}"

    def __enter__(self):
        if self.pod_class.needs_root and os.geteuid() != 0:
            pytest.skip("The stand-in node needs root, to run pods as their own user.")
        install()
        with contextlib.ExitStack() as undo:
            undo.callback(self.__exit__)
            self._start_control_plane()
            self.nodes += [StandInNode(self, f"node-{number}") for number in range(2)]
            self._prepare_namespace()
            self.restore()
            undo.pop_all()
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.close()
        for process in self.processes.values():
            process.kill()
            process.wait()

    @property
    def definition(self):
        return {
            "scheduler": "kubernetes",
            "kubeconfig": str(self.folder / "worker.kubeconfig"),
            "namespace": NAMESPACE,
            "image": "heldout-worker",
            "volume_claim": "shared",
            "folder": str(self.shared),
            "python": sys.executable,
            "gpu_type": GPU_TYPE,
            "cpus_per_gpu": 1,
            "max_nodes": 2,
            "price_per_gpu_hour": "3.60",
            "start_seconds": 120,
            # A pod has no copy of a model until it has downloaded one into its team's cache.
            "env": inherited(*CERTIFICATES, *DOWNLOADS),
        }

    # What the lifecycle tests ask of any cluster.

    def reach(self, url):
        return url

    def jobs(self):
        """Those that are waiting or have a process."""
        live = [job for job in self.get(JOBS)["items"] if not {"Complete", "Failed"} & _conditions(job)]
        return [job["metadata"]["name"] for job in live]

    def preempt(self, job_id):
        """Evicts one of its pods, as a drain does."""
        name = self.pods_of(job_id)[-1]["metadata"]["name"]
        self.post(
            f"{PODS}/{name}/eviction", {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        )

    def kill_node(self, rank):
        [job_id] = self.jobs()
        name = self.pods_of(job_id)[rank]["spec"]["nodeName"]
        next(node for node in self.nodes if node.name == name).kill()

    def restore(self):
        for node in self.nodes:
            node.start()
        self.unblock()
        wait_until(lambda: not any(node["spec"].get("taints") for node in self.get("/api/v1/nodes")["items"]))

    def block(self, nodes=None):
        for node in nodes or self.nodes:
            self.patch(f"/api/v1/nodes/{node.name}", {"spec": {"unschedulable": True}})

    def unblock(self):
        for node in self.nodes:
            self.patch(f"/api/v1/nodes/{node.name}", {"spec": {"unschedulable": False}})

    # As its administrator.

    def get(self, path, **query):
        return self._request("GET", path, params=query)

    def post(self, path, body):
        return self._request("POST", path, json=body)

    def patch(self, path, body):
        # A pod's conditions are merged by their type, and the lists of containers' states are replaced.
        return self._request(
            "PATCH", path, json=body, headers={"Content-Type": "application/strategic-merge-patch+json"}
        )

    def delete(self, path, **options):
        return self._request("DELETE", path, json={"propagationPolicy": "Background", **options})

    def pods_of(self, job_id):
        """By rank."""
        pods = self.get(PODS, labelSelector=f"job-name={job_id}", fieldSelector="status.phase!=Failed")["items"]
        return sorted(pods, key=lambda pod: pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"])

    def leftovers(self):
        paths = (JOBS, PODS, POLICIES, f"/api/v1/namespaces/{NAMESPACE}/secrets")
        # Kubernetes lists a deleted pod for as long as its node is dead.
        dead = [node.name for node in self.nodes if not node.is_up]
        return [
            each["metadata"]["name"]
            for path in paths
            for each in self.get(path)["items"]
            # The chart's own policy is no run's.
            if "app.kubernetes.io/name" not in each["metadata"].get("labels", {})
            if not ("deletionTimestamp" in each["metadata"] and each.get("spec", {}).get("nodeName") in dead)
        ]

    def logs(self):
        return "\n".join(
            f"--- {log}\n{log.read_text(errors='replace')[-2500:]}" for log in self.folder.glob("pods/*/*.log")
        )

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.post(path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def add_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.post("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def add_volume(self, folder, mode="ReadWriteMany", claimed_in=None):
        folder.mkdir()
        size, name = {"storage": "100Gi"}, {"metadata": {"name": folder.name}}
        volume = {"capacity": size, "accessModes": [mode], "hostPath": {"path": str(folder)}}
        self.post("/api/v1/persistentvolumes", name | {"spec": volume})
        if claimed_in:
            claim = {"accessModes": [mode], "resources": {"requests": size}, "volumeName": folder.name}
            self.post(f"/api/v1/namespaces/{claimed_in}/persistentvolumeclaims", name | {"spec": claim})

    def copies_of(self, folders):
        """On the volume, which is all that a pod can mount."""
        copies = {name: shutil.copytree(path, self.shared / "inputs" / name) for name, path in folders.items()}
        for copy in copies.values():
            subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
        return {name: str(copy) for name, copy in copies.items()}

    def helm(self, *words, values=None):
        command = [PROGRAMS / "helm", "--kubeconfig", self.folder / "admin.kubeconfig", *words]
        if values is not None:
            command += [ROOT / "helm", "--values", "-"]
        return subprocess.run(command, input=json.dumps(values), env=self._bare(), capture_output=True, text=True)

    def _request(self, method, path, **options):
        answer = self._http.request(method, path, **options)
        if answer.is_error:
            raise httpx.HTTPError(f"{method} {path}: {answer.text}")
        return answer.json()

    def _start_control_plane(self):
        etcd, peers = (f"http://127.0.0.1:{Endpoint.free('127.0.0.1', 0).port}" for _ in range(2))
        self._spawn(
            "etcd",
            *(f"--{option}-client-urls={etcd}" for option in ("listen", "advertise")),
            *(f"--{option}-peer-urls={peers}" for option in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peers}",
        )
        subprocess.run(["openssl", "genrsa", "-out", self.folder / "accounts.key"], check=True, capture_output=True)
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={self.port}"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=127.77.0.0/24"),
            *("--cert-dir=certificates", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *(f"--service-account-{option}-file=accounts.key" for option in ("key", "signing-key")),
            f"--service-account-issuer={self.url}",
            # A dead node's pods are given up in seconds, and not in five minutes.
            *(f"--default-{taint}-toleration-seconds=1" for taint in ("not-ready", "unreachable")),
        )
        wait_until(self._is_ready, what=lambda: (self.folder / "kube-apiserver.log").read_text()[-3000:])
        self._write_kubeconfig("admin", self._token)
        client = ("--kubeconfig=admin.kubeconfig", "--secure-port=0", "--leader-elect=false")
        self._spawn("kube-scheduler", *client)
        self._spawn(
            "kube-controller-manager",
            *client,
            f"--controllers={CONTROLLERS}",
            *("--flex-volume-plugin-dir=plugins", "--pvclaimbinder-sync-period=1s"),
            *("--node-monitor-period=1s", "--node-monitor-grace-period=20s", "--node-eviction-rate=1"),
        )

    def _is_ready(self):
        with contextlib.suppress(httpx.HTTPError, OSError):
            trusted, headers = (
                ssl.create_default_context(cafile=self.certificate),
                {"Authorization": f"Bearer {self._token}"},
            )
            self._http = httpx.Client(base_url=self.url, verify=trusted, headers=headers, trust_env=False, timeout=60)
            return self._http.get("/readyz").is_success
        return False

    def _prepare_namespace(self):
        """The worker gets the rights that the chart gives it, and no others."""
        self.add_namespace(NAMESPACE)
        self.add_volume(self.shared, claimed_in=NAMESPACE)
        cluster = {key: value for key, value in self.definition.items() if key != "kubeconfig"}
        values = CHART_VALUES | {"clusters": {"test": cluster}}
        access = self.helm("template", "--show-only=templates/access.yaml", "tests", values=values)
        assert access.returncode == 0, access.stderr
        for part in yaml.safe_load_all(access.stdout):
            group = "/api/v1" if part["apiVersion"] == "v1" else f"/apis/{part['apiVersion']}"
            namespace = part["metadata"].get("namespace", "default")
            self.post(f"{group}/namespaces/{namespace}/{part['kind'].lower()}s", part)
        self._write_kubeconfig("worker", self.token_of("default", "tests-worker"))

    def _write_kubeconfig(self, user, token):
        config = {
            "current-context": "tests",
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": user}}],
            "clusters": [
                {"name": "tests", "cluster": {"server": self.url, "certificate-authority": str(self.certificate)}}
            ],
            "users": [{"name": user, "user": {"token": token}}],
        }
        (self.folder / f"{user}.kubeconfig").write_text(json.dumps(config))

    def _bare(self):
        return {"HOME": str(self.folder)}

    def _spawn(self, program, *options):
        with (self.folder / f"{program}.log").open("wb") as log:
            # It ends with the tests, however they end.
            command = ["setpriv", "--pdeathsig=KILL", PROGRAMS / program, *options]
            self.processes[program] = subprocess.Popen(
                command, cwd=self.folder, env=self._bare(), stdout=log, stderr=log
            )


def _conditions(job):
    return {each["type"] for each in job["status"].get("conditions", []) if each["status"] == "True"}
