"""A rollout's sandbox in Docker: one container, in which each command is executed."""

import os
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

import docker
from docker.errors import ImageNotFound
from docker.types import Mount

from environments.harnesses.sandbox import INBOX, Command, Sandbox, SandboxError, SandboxSpec, over_disk
from heldout.capture.log import MEBIBYTE
from runs.runtimes.container import CONFINED, ENGINE_ERRORS, ENGINE_SECONDS, RUN_LABEL, explained, written_bytes
from runs.runtimes.processes import RUN_VARIABLE

# It lasts as long as our connection to its input, so a crash here ends the container. `wait` clears away orphans.
_FIRST_PROCESS = "exec 3<&0; while :; do cat <&3 >/dev/null & wait $! && exit; done"
# The engine walks the container's files for this.
DISK_LOOK_SECONDS = 5


def image_id(name: str) -> str:
    """Pulls the image if the engine lacks it."""
    with explained(f"The image {name} could not be pulled", SandboxError), closing(_connect()) as engine:
        try:
            return str(engine.images.get(name).id)
        except ImageNotFound:
            return str(engine.images.pull(name).id)


def _connect() -> docker.DockerClient:
    if not os.environ.get("DOCKER_HOST"):
        raise SandboxError("Docker is used only where DOCKER_HOST names an engine.")
    return docker.from_env(timeout=ENGINE_SECONDS)


class DockerSandbox(Sandbox):
    def __init__(self, spec: SandboxSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        if not spec.image:
            raise SandboxError("A Docker sandbox needs an image.")
        image = image_id(spec.image)
        with explained("The container could not be started", SandboxError), ExitStack() as stack:
            self.api = stack.enter_context(closing(_connect())).api
            self.id = self.api.create_container(image, **self._settings())["Id"]
            stack.callback(self._remove)
            stack.enter_context(closing(self.api.attach_socket(self.id, {"stdin": 1, "stream": 1})))
            self.api.start(self.id)
            self.execute(["mkdir", "-p", *spec.writable])
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def execute(self, words: list[str]) -> None:
        self.api.exec_start(self.api.exec_create(self.id, words))

    def _remove(self) -> None:
        with suppress(*ENGINE_ERRORS):
            self.api.remove_container(self.id, force=True, v=True)
        # If the engine had begun to remove it, the request above was refused.
        with suppress(*ENGINE_ERRORS):
            self.api.wait(self.id, ENGINE_SECONDS, condition="removed")

    def _start(self, words: list[str], env: dict[str, str], output: BinaryIO) -> Command:
        with explained("Docker could not run a command", SandboxError):
            created = self.api.exec_create(self.id, words, environment=env, workdir=self.spec.workdir)
            return _Executed(self, created, output)

    def _settings(self) -> dict[str, Any]:
        limits, run_id = self.spec.limits, os.environ.get(RUN_VARIABLE)
        mounts = {INBOX: self.inbox, **self.spec.mounts}
        host = self.api.create_host_config(
            **CONFINED,
            network_mode="none",
            mounts=[Mount(target, str(source), "bind", read_only=True) for target, source in mounts.items()],
            mem_limit=f"{limits.memory_mb}m",
            memswap_limit=f"{limits.memory_mb}m",
            pids_limit=limits.processes,
            cpu_period=100_000,
            cpu_quota=limits.cpus * 100_000,
            auto_remove=True,
        )
        return {
            "entrypoint": ["/bin/sh", "-c", _FIRST_PROCESS],
            # Tasks are written for root. It has no capability, and can write nowhere on the host.
            "user": "0:0",
            "hostname": "sandbox",
            "stdin_open": True,
            "labels": {RUN_LABEL: run_id} if run_id else {},
            "host_config": host,
            # Else the SDK adds the worker's proxies, with their passwords.
            "use_config_proxy": False,
        }


class _Executed(Command):
    def __init__(self, sandbox: DockerSandbox, created: dict[str, str], output: BinaryIO) -> None:
        self._sandbox, self._created, self._looked = sandbox, created, time.monotonic()
        chunks = sandbox.api.exec_start(created, stream=True)
        self._copying = threading.Thread(target=self._copy, args=[chunks, output], daemon=True)
        self._copying.start()

    def wait(self, seconds: float) -> int | None:
        self._copying.join(seconds)
        with explained("Docker stopped answering", SandboxError):
            state = self._sandbox.api.exec_inspect(self._created)
        if state["Running"] and not self._copying.is_alive():
            time.sleep(seconds / 10)
        return None if state["Running"] else state["ExitCode"]

    def breach(self) -> str | None:
        """The kernel enforces the other limits."""
        if time.monotonic() - self._looked < DISK_LOOK_SECONDS:
            return None
        self._looked, limits = time.monotonic(), self._sandbox.spec.limits
        over = written_bytes(self._sandbox.api, self._sandbox.id) > limits.disk_mb * MEBIBYTE
        return over_disk(limits) if over else None

    def end(self) -> None:
        # The signal reaches every process of the container but the first.
        with explained("Docker stopped answering", SandboxError):
            self._sandbox.execute(["/bin/sh", "-c", "kill -KILL -1"])
        self._copying.join(ENGINE_SECONDS)

    @staticmethod
    def _copy(chunks: Any, output: BinaryIO) -> None:
        with suppress(*ENGINE_ERRORS, ValueError), closing(chunks):
            for chunk in chunks:
                output.write(chunk)
                output.flush()
