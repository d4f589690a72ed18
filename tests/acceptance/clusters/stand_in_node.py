"""In place of a kubelet, which changes its whole host: runs the pods that the real scheduler binds to it.

A container is a local process under bubblewrap, with the pod's user, no capabilities, and only the pod's mounts beside
this machine's programs and this checkout, which stand for every image. Pods share the loopback network, and no resource
limit is enforced.
"""

import base64
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil

from tests.support.commands import ROOT

GPU_TYPE = "Stand-in"
CAPACITY = {"cpu": "128", "memory": "256Gi", "pods": "110", "nvidia.com/gpu": "2"}
MISSING_IMAGE = "missing.invalid/image"
IMAGE = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys", sys.base_prefix, sys.prefix, ROOT]
IMAGE_ENV = {
    "PATH": f"{Path(sys.executable).parent}:/opt/deploy:/opt/driver:/usr/local/bin:/usr/bin:/bin",
    "HOME": "/home/heldout",
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
}


def now(timespec="seconds"):
    return datetime.now(UTC).isoformat(timespec=timespec).replace("+00:00", "Z")


class StandInNode:
    def __init__(self, cluster, name):
        self.cluster, self.name, self.pods = cluster, name, {}
        self.is_up = False
        self._lock, self._closed, self._beat_at = threading.Lock(), threading.Event(), 0
        labels = {"kubernetes.io/hostname": name, "nvidia.com/gpu.product": GPU_TYPE}
        cluster.post("/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})
        self.start()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def start(self):
        self.is_up = True

    def kill(self):
        """As by a power cut: its processes die, and nobody is told."""
        with self._lock:
            self.is_up = False
            for pod in self.pods.values():
                pod.kill()

    def close(self):
        self.kill()
        self._closed.set()
        self._thread.join()

    def _serve(self):
        while not self._closed.wait(self.cluster.pod_class.sync_seconds):
            with self._lock:
                try:
                    if self.is_up:
                        self._beat()
                        self._sync()
                except httpx.HTTPError:
                    traceback.print_exc(limit=0)

    def _beat(self):
        if time.monotonic() - self._beat_at > 2:
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
            status = {"capacity": CAPACITY, "allocatable": CAPACITY, "conditions": [ready]}
            self.cluster.patch(f"/api/v1/nodes/{self.name}/status", {"status": status})
            self._beat_at = time.monotonic()

    def _sync(self):
        listed = self.cluster.get("/api/v1/pods", fieldSelector=f"spec.nodeName={self.name}")["items"]
        bound = {pod["metadata"]["uid"]: pod for pod in listed}
        for uid in self.pods.keys() - bound.keys():
            self.pods.pop(uid).kill()
        for uid, pod in bound.items():
            if uid not in self.pods:
                self.pods[uid] = self.cluster.pod_class(self.cluster, pod)
            self.pods[uid].sync(pod)


class RunningPod:
    # To run it as its own user.
    needs_root = True
    sync_seconds = 0.3

    def __init__(self, cluster, pod):
        self.cluster, self.meta, self.spec = cluster, pod["metadata"], pod["spec"]
        self.namespace = f"/api/v1/namespaces/{self.meta['namespace']}"
        self.folder = cluster.folder / "pods" / self.meta["uid"]
        self.folder.mkdir(parents=True)
        self.containers = [*self.spec.get("initContainers", []), *self.spec["containers"]]
        self.states = [{"waiting": {"reason": "PodInitializing"}} for _ in self.containers]
        self.status = {"phase": "Pending", "startTime": now(), "podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}
        self.began, self.turn, self.process, self.kill_at, self.reported = time.monotonic(), 0, None, None, None
        self.is_ready = False

    @property
    def has_ended(self):
        return self.status["phase"] in ("Succeeded", "Failed")

    @property
    def log(self):
        return "".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("*.log")))

    def sync(self, pod):
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if not self.has_ended:
            if time.monotonic() - self.began > self.spec.get("activeDeadlineSeconds", float("inf")):
                message = "Pod was active on the node longer than the specified deadline"
                self.status |= {"reason": "DeadlineExceeded", "message": message}
            if is_deleted or "reason" in self.status:
                self._terminate(pod["metadata"].get("deletionGracePeriodSeconds"))
            self._advance()
        address = f"{self.namespace}/pods/{self.meta['name']}"
        if (status := self._whole_status()) != self.reported:
            self.cluster.patch(f"{address}/status", {"metadata": {"uid": self.meta["uid"]}, "status": status})
            self.reported = status
        if is_deleted and self.has_ended and pod["metadata"]["deletionGracePeriodSeconds"]:
            self.cluster.delete(address, gracePeriodSeconds=0, preconditions={"uid": self.meta["uid"]})

    def kill(self):
        """The kernel ends the rest of a PID namespace with its first process."""
        if self.process and self.process.poll() is None:
            self._signal(signal.SIGKILL, depth=1)
            self.process.wait()

    def _signal(self, number, depth):
        """bwrap's child is the namespace's first process, and that one's eldest is the container's."""
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.process.pid)
            for _ in range(depth):
                process = min(process.children(), key=psutil.Process.create_time, default=process)
            process.send_signal(number)

    def _terminate(self, grace):
        if self.kill_at is None:
            self.kill_at = time.monotonic() + (self.spec["terminationGracePeriodSeconds"] if grace is None else grace)
            if self.process and self.process.poll() is None:
                self._signal(signal.SIGTERM, depth=2)
        elif time.monotonic() > self.kill_at:
            self.kill()

    def _advance(self):
        is_last = self.turn == len(self.containers) - 1
        if self.process is None:
            if self.kill_at is None:
                self._start(self.containers[self.turn])
            else:
                self.status["phase"] = "Failed"
        elif (code := self.process.poll()) is None:
            self.is_ready = is_last and (self.is_ready or self._probe(self.containers[-1]))
            self.status["phase"] = "Running" if is_last else "Pending"
        else:
            self._exited(code if code >= 0 else 128 - code, is_last)

    def _exited(self, code, is_last):
        ending = {"exitCode": code, "finishedAt": now(), "reason": "Error" if code else "Completed"}
        message = {"message": self.log[-2048:]} if code else {}
        self.states[self.turn] = {"terminated": self.states[self.turn]["running"] | ending | message}
        self.process, self.is_ready = None, False
        if self.spec["restartPolicy"] == "Always" and self.kill_at is None:
            return
        if code or is_last:
            self.status["phase"] = "Failed" if code or "reason" in self.status else "Succeeded"
        else:
            self.turn += 1

    def _start(self, container):
        if container["image"] == MISSING_IMAGE:
            message = f'Back-off pulling image "{MISSING_IMAGE}"'
            self.states[self.turn] = {"waiting": {"reason": "ImagePullBackOff", "message": message}}
            return
        command, env = self._confined(container, container["command"])
        with (self.folder / f"{self.turn}.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(command, env=env, start_new_session=True, **streams)
        self.states[self.turn] = {"running": {"startedAt": now()}}

    def _probe(self, container):
        probe = container.get("readinessProbe", {})
        if request := probe.get("httpGet"):
            port = next(each["containerPort"] for each in container["ports"] if each["name"] == request["port"])
            with contextlib.suppress(httpx.HTTPError):
                return httpx.get(f"http://127.0.0.1:{port}{request['path']}", trust_env=False).is_success
            return False
        return not probe or self.execute(*probe["exec"]["command"]).returncode == 0

    def execute(self, *command):
        """As `kubectl exec` would, but for the processes that it sees."""
        words, env = self._confined(self.containers[-1], command)
        return subprocess.run(words, env=env, capture_output=True, text=True)

    def _confined(self, container, command):
        env, user = self._variables(container), self.spec["securityContext"]["runAsUser"]
        (passwd := self.folder / "passwd").write_text(f"heldout:x:{user}:{user}::/home/heldout:/bin/sh\n")
        words = ["bwrap", "--unshare-pid", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
        words += ["--perms", "1777", "--tmpfs", "/tmp", "--perms", "0777", "--tmpfs", "/home/heldout"]
        mounts = [("--ro-bind-try", path, path) for path in IMAGE]
        mounts += [("--ro-bind", ROOT / "deploy", "/opt/deploy"), ("--ro-bind", passwd, "/etc/passwd")]
        if gpus := int(container["resources"].get("limits", {}).get("nvidia.com/gpu", 0)):
            mounts.append(("--ro-bind", self._driver(gpus), "/opt/driver/nvidia-smi"))
        for mount in sorted(container.get("volumeMounts", []), key=lambda each: each["mountPath"]):
            mounts.append(("--ro-bind" if mount.get("readOnly") else "--bind", self._source(mount), mount["mountPath"]))
        for option, source, target in mounts:
            # As a container runtime makes them: root's, and open to all.
            words += [word for parent in reversed(Path(target).parents[:-1]) for word in ("--dir", parent)]
            words += [option, source, target]
        words += ["--chdir", "/home/heldout", "setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        expanded = [
            re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", word) for word in command
        ]
        return [*map(str, words), "--no-new-privs", "--bounding-set=-all", "--inh-caps=-all", *expanded], env

    def _driver(self, gpus):
        """A scripted nvidia-smi, which lists as many GPUs as the pod was given."""
        cards = "".join(f"{index}, GPU-{index}, {GPU_TYPE}, 81920\n" for index in range(gpus))
        script = self.folder / "nvidia-smi"
        script.write_text(f'#!/bin/sh\ncase "$1" in --query-gpu=index,uuid,name,*) printf "{cards}";; esac\n')
        script.chmod(0o755)
        return script

    def _variables(self, container):
        env = IMAGE_ENV | {"HOSTNAME": self.meta["name"]}
        for source in container.get("envFrom", []):
            if secret := source.get("secretRef"):
                data = self.cluster.get(f"{self.namespace}/secrets/{secret['name']}")["data"]
                env |= {name: base64.b64decode(value).decode() for name, value in data.items()}
            else:
                env |= self._config_map(source["configMapRef"])
        fields = {
            f"metadata.{kind}['{name}']": value
            for kind in ("annotations", "labels")
            for name, value in self.meta.get(kind, {}).items()
        } | {"status.podIP": self.status["podIP"]}
        for each in container.get("env", []):
            env[each["name"]] = (
                fields[each["valueFrom"]["fieldRef"]["fieldPath"]] if "valueFrom" in each else each["value"]
            )
        return env

    def _config_map(self, reference):
        return self.cluster.get(f"{self.namespace}/configmaps/{reference['name']}")["data"]

    def _source(self, mount):
        volume = next(each for each in self.spec["volumes"] if each["name"] == mount["name"])
        if claim := volume.get("persistentVolumeClaim"):
            name = self.cluster.get(f"{self.namespace}/persistentvolumeclaims/{claim['claimName']}")["spec"][
                "volumeName"
            ]
            folder = Path(self.cluster.get(f"/api/v1/persistentvolumes/{name}")["spec"]["hostPath"]["path"])
        elif not (folder := self.folder / volume["name"]).exists():
            folder.mkdir()
            for name, text in self._files(volume).items():
                (folder / name).write_text(text)
        # What a kubelet does for `fsGroup`. The folders of a `subPath` are root's too, with the volume's own mode.
        os.chown(folder, -1, self.spec["securityContext"]["fsGroup"])
        folder.chmod(0o2770)
        for part in Path(mount.get("subPath", "")).parts:
            with contextlib.suppress(FileExistsError):
                (folder := folder / part).mkdir()
                folder.chmod(0o2770)
        return folder

    def _files(self, volume):
        if "projected" in volume:
            token = self.cluster.token_of(self.meta["namespace"], self.spec["serviceAccountName"])
            return {"token": token, "ca.crt": self.cluster.certificate.read_text()}
        return self._config_map(volume["configMap"]) if "configMap" in volume else {}

    def _whole_status(self):
        statuses = [
            {"name": each["name"], "image": each["image"], "imageID": "", "restartCount": 0, "state": state}
            | {"ready": self.is_ready}
            for each, state in zip(self.containers, self.states, strict=True)
        ]
        return self.status | {
            "initContainerStatuses": statuses[:-1],
            "containerStatuses": statuses[-1:],
            "conditions": [{"type": "Ready", "status": str(self.is_ready)}],
        }
