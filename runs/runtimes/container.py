"""The Docker runtime."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from uuid import UUID

import docker
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import DeviceRequest, LogConfig, Mount

from heldout.capture.log import Log
from runs.runtimes.environment import PROXIES, inherited, job_environment
from runs.runtimes.job import Job
from runs.runtimes.messages import JobError
from runs.runtimes.processes import marked, signal_at_exit
from runs.runtimes.sandbox import Layout, under_first_process

RUN_LABEL = "heldout.run"
MAX_PROCESSES = 16_384
# Data loaders and NCCL need far more than Docker's 64 MB. It is used only as needed, and counts as memory.
SHARED_MEMORY = "16g"
ENGINE_SECONDS = 60
RETRY_SECONDS = 0.5
ENGINE_ERRORS = (DockerException, OSError)
CONFINED: dict[str, Any] = {
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges"],
    # Docker's own log would hold the secrets unmasked, and has no limit.
    "log_config": LogConfig(type="none"),
}
logger = logging.getLogger(__name__)


def is_available() -> bool:
    """Access to an engine amounts to root, so the operator has to name the one that teams may use."""
    if not os.environ.get("DOCKER_HOST"):
        return False
    try:
        with closing(docker.from_env(timeout=5)) as engine:
            return bool(engine.ping())
    except ENGINE_ERRORS as error:
        logger.warning("Docker is not offered, because the engine at DOCKER_HOST cannot be used: %s", error)
        return False


def kill_containers(run_id: UUID) -> bool:
    """Whether any was running. Only the engine can tell, so this waits until it answers."""
    found = False
    while True:
        with suppress(*ENGINE_ERRORS), closing(docker.from_env(timeout=ENGINE_SECONDS)) as engine:
            if not (running := engine.api.containers(filters={"label": f"{RUN_LABEL}={run_id}"})):
                return found
            found = True
            for container in running:
                engine.api.kill(container["Id"])
            continue
        time.sleep(RETRY_SECONDS)


def remove_containers(run_id: UUID) -> None:
    with suppress(*ENGINE_ERRORS), closing(docker.from_env(timeout=ENGINE_SECONDS)) as engine:
        for container in engine.api.containers(all=True, filters={"label": f"{RUN_LABEL}={run_id}"}):
            engine.api.remove_container(container["Id"], force=True, v=True)


def written_bytes(api: docker.APIClient, container_id: str) -> int:
    with suppress(*ENGINE_ERRORS):
        return sum(container.get("SizeRw", 0) for container in api.containers(size=True, filters={"id": container_id}))
    return 0


class ContainerJob(Job):
    _engine: docker.DockerClient
    _container: Any
    _copying: threading.Thread
    _signalling: threading.Thread | None = None

    def prepare(self, log: Log) -> dict[str, Any]:
        with explained("Docker could not be reached"):
            self._engine = docker.from_env(timeout=ENGINE_SECONDS)
        with explained(f"The image {self.spec.image} could not be pulled"):
            image = self._image(log)
        with explained("The container could not be created"):
            self._container = self._engine.containers.create(image.id, **self._settings())
        if self.assignment.docker_network == "none":
            log.note("This container has no network. The operator can give it one with HELDOUT_DOCKER_NETWORK.")
        digest = next(iter(image.attrs.get("RepoDigests") or []), image.id).rpartition("@")[2]
        return {"image": {"name": self.spec.image, "id": image.id, "digest": digest}}

    def start(self, stdout: int, stderr: int) -> None:
        with explained("The container could not be started"):
            frames = self._container.attach(stream=True, demux=True)
            self._copying = threading.Thread(target=_copy, args=[frames, stdout, stderr], daemon=True)
            self._copying.start()
            self._container.start()
            self._container.reload()
        # The id is the engine's host's. In a worker that is itself in a container, it could be another process's.
        if (first := self._container.attrs["State"]["Pid"]) in (each.pid for each in marked(self.assignment.run_id)):
            with suppress(ProcessLookupError):
                signal_at_exit(first, signal.SIGUSR2)

    def wait(self) -> int:
        with explained("Docker stopped answering"):
            code = self._container.wait()["StatusCode"]
        self._copying.join()
        return int(code)

    def terminate(self) -> None:
        # On a thread, because an engine that hangs must not delay the SIGKILL.
        if self._signalling is None or not self._signalling.is_alive():
            self._signalling = threading.Thread(target=self._signal, daemon=True)
            self._signalling.start()

    def is_over_memory(self) -> bool:
        with suppress(*ENGINE_ERRORS):
            return bool(self._engine.api.inspect_container(self._container.id)["State"]["OOMKilled"])
        return False

    def hidden_disk_usage(self) -> int:
        return written_bytes(self._engine.api, self._container.id)

    def _signal(self) -> None:
        with suppress(*ENGINE_ERRORS):
            self._container.kill("SIGTERM")
        time.sleep(RETRY_SECONDS)

    def _image(self, log: Log) -> Any:
        try:
            return self._engine.images.get(self.spec.image)
        except ImageNotFound:
            log.note(f"Pulling the image {self.spec.image}.")
            return self._engine.images.pull(self.spec.image)

    def _settings(self) -> dict[str, Any]:
        assignment, layout = self.assignment, Layout(self.assignment, self.folder)
        # The user has no entry in the image's /etc/passwd, and torch asks for its name.
        base = inherited(*PROXIES) | {"USER": "heldout"}
        environment = job_environment(assignment, self.folder, self.secrets, base, layout.seen_as)
        memory = f"{self.spec.memory_mb}m" if self.spec.memory_mb else None
        gpus = [DeviceRequest(device_ids=assignment.gpu_ids, capabilities=[["gpu"]])] if assignment.gpu_ids else []
        return {
            "entrypoint": under_first_process(self.command("python3"), self.spec.grace_seconds),
            "environment": environment | {"NVIDIA_VISIBLE_DEVICES": ",".join(assignment.gpu_ids) or "void"},
            "working_dir": layout.seen_as(self.folder.work),
            "mounts": [Mount(at, str(path), "bind", read_only=not writable) for path, at, writable in layout.mounts()],
            "labels": {RUN_LABEL: str(assignment.run_id)},
            # The worker must be able to read and delete what the job writes.
            "user": f"{os.getuid()}:{os.getgid()}",
            **CONFINED,
            "network_mode": assignment.docker_network,
            "mem_limit": memory,
            "memswap_limit": memory,
            "pids_limit": MAX_PROCESSES,
            "shm_size": SHARED_MEMORY,
            "device_requests": gpus,
            "detach": True,
        }


def _copy(frames: Iterator[tuple[bytes | None, bytes | None]], stdout: int, stderr: int) -> None:
    with suppress(*ENGINE_ERRORS):
        for frame in frames:
            for data, descriptor in zip(frame, (stdout, stderr), strict=True):
                while data:
                    data = data[os.write(descriptor, data) :]


@contextmanager
def explained(what: str, failure: type[Exception] = JobError) -> Iterator[None]:
    try:
        yield
    except ENGINE_ERRORS as error:
        cause = error.explanation if isinstance(error, APIError) else error
        raise failure(f"{what}: {str(cause).rstrip('.')}.") from None
