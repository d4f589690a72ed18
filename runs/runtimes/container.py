"""Docker: images, confined containers, and the runtime that runs a job in one. No other module calls its API."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any
from uuid import UUID

import docker
from docker.errors import APIError, DockerException, ImageNotFound
from docker.types import DeviceRequest, LogConfig

from heldout.capture.log import Log
from runs.runtimes.environment import PROXIES, RUN_LABEL, TRIAL_LABEL, inherited, job_environment
from runs.runtimes.folder import JobError
from runs.runtimes.job import Job, Layout, Mount, under_first_process
from runs.runtimes.processes import marked, signal_at_exit

MAX_PROCESSES = 16_384
# Data loaders and NCCL need far more than Docker's 64 MB. It is used only as needed, and counts as memory.
SHARED_MEMORY = "16g"
ENGINE_SECONDS = 60
RETRY_SECONDS = 0.5
ENGINE_ERRORS = (DockerException, OSError)
NO_ANSWER = "Docker stopped answering"
logger = logging.getLogger(__name__)

# What to raise when the engine fails, with a sentence for the user.
Failure = type[Exception]


def _connect(seconds: int = ENGINE_SECONDS) -> docker.DockerClient:
    return docker.from_env(timeout=seconds)


def is_available() -> bool:
    """Access to an engine amounts to root, so the operator has to name the one that teams may use."""
    if not os.environ.get("DOCKER_HOST"):
        return False
    try:
        with closing(_connect(5)) as engine:
            return bool(engine.ping())
    except ENGINE_ERRORS as error:
        logger.warning("Docker is not offered, because the engine at DOCKER_HOST cannot be used: %s", error)
        return False


def kill_containers(run_id: UUID) -> bool:
    """Whether any was running. Only the engine can tell, so this waits until it answers."""
    found = False
    while True:
        with suppress(*ENGINE_ERRORS), closing(_connect()) as engine:
            if not (running := engine.api.containers(filters={"label": f"{RUN_LABEL}={run_id}"})):
                return found
            found = True
            for container in running:
                engine.api.kill(container["Id"])
            continue
        time.sleep(RETRY_SECONDS)


def remove_containers(run_id: UUID) -> None:
    with suppress(*ENGINE_ERRORS), closing(_connect()) as engine:
        for container in engine.api.containers(all=True, filters={"label": f"{RUN_LABEL}={run_id}"}):
            engine.api.remove_container(container["Id"], force=True, v=True)
        # Those of a Compose task.
        for network in engine.api.networks(filters={"label": f"{RUN_LABEL}={run_id}"}):
            engine.api.remove_network(network["Id"])
        for volume in engine.api.volumes(filters={"label": f"{RUN_LABEL}={run_id}"})["Volumes"] or ():
            engine.api.remove_volume(volume["Name"])


def pulled_image(name: str, failure: Failure, log: Log | None = None) -> dict[str, str]:
    """Its name, id and digest. It is pulled only if the engine lacks it."""
    with _engine(f"The image {name} could not be pulled", failure) as engine:
        try:
            image = engine.images.get(name)
        except ImageNotFound:
            if log:
                log.note(f"Pulling the image {name}.")
            image = engine.images.pull(name)
    digest = next(iter(image.attrs.get("RepoDigests") or []), image.id).rpartition("@")[2]
    return {"name": name, "id": image.id, "digest": digest}


def written_bytes(trial: str) -> int:
    """By all the containers of one of Harbor's trials."""
    with suppress(*ENGINE_ERRORS), closing(_connect()) as engine:
        containers = engine.api.containers(size=True, filters={"label": f"{TRIAL_LABEL}={trial}"})
        return sum(each.get("SizeRw", 0) for each in containers)
    return 0


class Container:
    """It has no capability and can gain none."""

    def __init__(
        self,
        image_id: str,
        entrypoint: list[str],
        failure: Failure,
        *,
        run_id: UUID | str | None,
        user: str,
        mounts: Iterable[Mount],
        memory_mb: int | None,
        processes: int,
        gpu_ids: Sequence[str] = (),
        shared_memory: str | None = None,
        network: str = "none",
        workdir: str | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._failure = failure
        memory = f"{memory_mb}m" if memory_mb else None
        with _explained("The container could not be created", failure), ExitStack() as opened:
            self._api = opened.enter_context(closing(_connect())).api
            host = self._api.create_host_config(
                cap_drop=["ALL"],
                security_opt=["no-new-privileges"],
                # Docker's own log would hold the secrets unmasked, and has no limit.
                log_config=LogConfig(type="none"),
                network_mode=network,
                mounts=[docker.types.Mount(m.target, str(m.source), "bind", read_only=not m.writable) for m in mounts],
                mem_limit=memory,
                memswap_limit=memory,
                pids_limit=processes,
                shm_size=shared_memory,
                device_requests=[DeviceRequest(device_ids=list(gpu_ids), capabilities=[["gpu"]])] if gpu_ids else [],
            )
            self._id = self._api.create_container(
                image_id,
                entrypoint=entrypoint,
                user=user,
                working_dir=workdir,
                environment=variables,
                labels={RUN_LABEL: str(run_id)} if run_id else {},
                host_config=host,
                detach=True,
                # The SDK would add the worker's proxies, with their passwords.
                use_config_proxy=network != "none",
            )["Id"]
            self._opened = opened.pop_all()

    def copy_output(self, stdout: int, stderr: int) -> threading.Thread:
        """Call it before `start`. The thread ends with the container."""
        with _explained("The container could not be started", self._failure):
            return _copying(self._api.attach(self._id, stream=True, demux=True), stdout, stderr)

    def start(self) -> int:
        """The id of its first process, on the engine's host."""
        with _explained("The container could not be started", self._failure):
            self._api.start(self._id)
            return int(self._api.inspect_container(self._id)["State"]["Pid"])

    def wait(self) -> int:
        with _explained(NO_ANSWER, self._failure):
            return int(self._api.wait(self._id)["StatusCode"])

    def terminate(self) -> None:
        with suppress(*ENGINE_ERRORS):
            self._api.kill(self._id, "SIGTERM")

    def is_over_memory(self) -> bool:
        with suppress(*ENGINE_ERRORS):
            return bool(self._api.inspect_container(self._id)["State"]["OOMKilled"])
        return False

    def written_bytes(self) -> int:
        with suppress(*ENGINE_ERRORS):
            return sum(each.get("SizeRw", 0) for each in self._api.containers(size=True, filters={"id": self._id}))
        return 0


class ContainerJob(Job):
    _container: Container
    _copying: threading.Thread
    _signalling: threading.Thread | None = None

    def prepare(self, log: Log) -> dict[str, Any]:
        assignment, layout = self.assignment, Layout(self.assignment, self.folder)
        image = pulled_image(str(self.spec.image), JobError, log)
        # The user has no entry in the image's /etc/passwd, and torch asks for its name.
        base = inherited(*PROXIES) | {"USER": "heldout"}
        variables = job_environment(assignment, self.folder, self.secrets, base, layout.seen_as)
        self._container = Container(
            image["id"],
            under_first_process(self.command("python3"), self.spec.grace_seconds),
            JobError,
            run_id=assignment.run_id,
            # The worker must be able to read and delete what the job writes.
            user=f"{os.getuid()}:{os.getgid()}",
            mounts=layout.mounts(),
            memory_mb=self.spec.memory_mb,
            processes=MAX_PROCESSES,
            gpu_ids=assignment.gpu_ids,
            shared_memory=SHARED_MEMORY,
            network=assignment.docker_network,
            workdir=layout.seen_as(self.folder.work),
            variables=variables | {"NVIDIA_VISIBLE_DEVICES": ",".join(assignment.gpu_ids) or "void"},
        )
        if assignment.docker_network == "none":
            log.note("This container has no network. The operator can give it one with HELDOUT_DOCKER_NETWORK.")
        return {"image": image}

    def start(self, stdout: int, stderr: int) -> None:
        self._copying = self._container.copy_output(stdout, stderr)
        # In a worker that is itself in a container, the id could be another process's.
        if (first := self._container.start()) in (each.pid for each in marked(self.assignment.run_id)):
            with suppress(ProcessLookupError):
                signal_at_exit(first, signal.SIGUSR2)

    def wait(self) -> int:
        code = self._container.wait()
        self._copying.join()
        return code

    def terminate(self) -> None:
        # On a thread, because an engine that hangs must not delay the SIGKILL.
        if self._signalling is None or not self._signalling.is_alive():
            self._signalling = threading.Thread(target=self._signal, daemon=True)
            self._signalling.start()

    def is_over_memory(self) -> bool:
        return self._container.is_over_memory()

    def hidden_disk_usage(self) -> int:
        return self._container.written_bytes()

    def _signal(self) -> None:
        self._container.terminate()
        time.sleep(RETRY_SECONDS)


def _copying(frames: Iterator[tuple[bytes | None, bytes | None]], stdout: int, stderr: int) -> threading.Thread:
    def copy() -> None:
        with suppress(*ENGINE_ERRORS):
            for frame in frames:
                for data, descriptor in zip(frame, (stdout, stderr), strict=True):
                    while data:
                        data = data[os.write(descriptor, data) :]

    (thread := threading.Thread(target=copy, daemon=True)).start()
    return thread


@contextmanager
def _engine(what: str, failure: Failure) -> Iterator[docker.DockerClient]:
    if not os.environ.get("DOCKER_HOST"):
        raise failure("Docker is used only where DOCKER_HOST names an engine.")
    with _explained("Docker could not be reached", failure):
        engine = _connect()
    with _explained(what, failure), closing(engine):
        yield engine


@contextmanager
def _explained(what: str, failure: Failure) -> Iterator[None]:
    try:
        yield
    except ENGINE_ERRORS as error:
        cause = error.explanation if isinstance(error, APIError) else error
        raise failure(f"{what}: {str(cause).rstrip('.')}.") from None
