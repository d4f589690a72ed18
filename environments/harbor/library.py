"""Trials in Docker and in the cloud, which Harbor's own library runs. It is in a process of its own: see host/."""

import json
import os
import select
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

from environments.harbor.host.messages import Ended, Exited, Launch, Settings, Started, TrialRequest, decode, encode
from environments.harbor.task import File, Files, HarborTask
from environments.harbor.verdicts import Agent, Played, judged, unjudged
from environments.harnesses.definition import SandboxKind
from environments.harnesses.install import harbor_receipt
from environments.harnesses.launch import SOCKET_FOLDER, SOCKET_NAME
from environments.harnesses.sandbox import (
    INTERRUPTED,
    WATCH_SECONDS,
    Command,
    Finished,
    Sandbox,
    SandboxError,
    SandboxSpec,
    Turn,
    over_disk,
    private_folder,
)
from heldout.capture.log import MEBIBYTE
from runs.protocol.endpoints import GATEWAY_VARIABLE
from runs.runtimes import cloud, egress
from runs.runtimes.environment import CERTIFICATES, PROXIES, harbor_command, inherited
from runs.runtimes.processes import RUN_VARIABLE

NOT_INSTALLED = "Harbor's library is not installed here. Run `heldout harness install --harbor`."
# The engine walks the containers' files for this.
DISK_CHECK_SECONDS = 5


class Library:
    def __init__(self, control: socket.socket) -> None:
        self._control = control

    def play(self, task: HarborTask, spec: SandboxSpec, agent: Agent) -> Played:
        with private_folder() as name, self._channel() as channel:
            folder = Path(name)
            (folder / "sandbox").mkdir()
            sandbox = _HarborSandbox(spec, folder / "sandbox", channel, f"heldout-{uuid4().hex[:12]}")
            channel.send(_request(task, sandbox, agent, folder))
            try:
                while not isinstance(message := channel.receive(WATCH_SECONDS), Ended):
                    if spec.interrupted and spec.interrupted.is_set():
                        raise SandboxError(INTERRUPTED)
                    # An agent that was ended at the limit is still judged, so the task's scripts have as much again.
                    if sandbox.has_written(2 * spec.limits.disk_mb):
                        raise SandboxError(f"The task's scripts wrote more than twice {over_disk(spec.limits)}.")
                    if isinstance(message, Started) and callable(agent):
                        sandbox.home = message.home
                        instruction = task.all_steps[message.step].instruction
                        agent(sandbox, Turn(message.step, instruction, {}, message.mcp_servers, task.skills_dir))
                        channel.send("done")
            finally:
                channel.finish()
        if message.failure:
            raise SandboxError(message.failure)
        judgement = (
            unjudged(message.no_reward, message.output)
            if message.no_reward
            else judged(message.rewards, message.output)
        )
        return Played(judgement, Finished(message.solution_code, message.solution_output), message.left_processes)

    @contextmanager
    def _channel(self) -> Iterator["_Channel"]:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, suppress(OSError):
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            yield _Channel(ours)


@contextmanager
def open_library(sandbox: SandboxKind, secrets: Sequence[str]) -> Iterator[Library]:
    if not harbor_receipt():
        raise SandboxError(NOT_INSTALLED)
    if sandbox == "docker" and not os.environ.get("DOCKER_HOST"):
        raise SandboxError("Docker is used only where DOCKER_HOST names an engine.")
    run_id = os.environ.get(RUN_VARIABLE) or str(uuid4())
    ours, theirs = socket.socketpair()
    with ours, private_folder() as folder:
        # A task can read any variable of that process as ${NAME}, so Heldout's own settings go by the socket.
        settings = Settings(
            sandbox=sandbox,
            run_id=run_id,
            secrets=list(secrets),
            gateway=os.environ.get(GATEWAY_VARIABLE),
            build_network=os.environ.get("HELDOUT_DOCKER_NETWORK", "none"),
        )
        provider = cloud.variables_of(sandbox) if sandbox in cloud.PROVIDERS else inherited("DOCKER_*")
        hosts = (egress.OPEN_VARIABLE, egress.CLOSED_VARIABLE)
        env = inherited("PATH", RUN_VARIABLE, *hosts, *CERTIFICATES, *PROXIES, *secrets) | provider
        env |= {"HOME": folder, "TMPDIR": folder, "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        ours.sendall(encode(settings))
        with theirs:
            command = harbor_command("environments.harbor.host")
            host = subprocess.Popen(command, env=env, cwd=folder, stdin=theirs.fileno(), start_new_session=True)
        try:
            # Its first word says that it has loaded, which no trial should be timed for.
            if not ours.recv(1):
                raise SandboxError("Harbor's library could not be loaded. The log says why.")
            yield Library(ours)
        finally:
            ours.close()
            host.wait()


class _Channel:
    """The connection of one trial. When it closes, the trial is cancelled."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._unread = connection, b""

    def send(self, message: Any) -> None:
        with suppress(OSError):
            self._connection.sendall(encode(message))

    def receive(self, seconds: float) -> Any:
        """None if nothing has come after so long."""
        waiting = select.poll()
        waiting.register(self._connection, select.POLLIN)
        while b"\n" not in self._unread:
            if not waiting.poll(seconds * 1000):
                return None
            if not (chunk := self._read()):
                raise SandboxError("Harbor's process has ended.")
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return decode(line)

    def finish(self) -> None:
        """Returns when the sandbox is gone."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
        while self._read():
            pass

    def _read(self) -> bytes:
        with suppress(OSError):
            return self._connection.recv(MEBIBYTE)
        return b""


class _HarborSandbox(Sandbox):
    def __init__(self, spec: SandboxSpec, folder: Path, channel: _Channel, name: str) -> None:
        super().__init__(spec, folder)
        self.channel, self.name, self.is_remote = channel, name, spec.kind != "docker"
        self._measured = time.monotonic()

    def has_written(self, megabytes: int) -> bool:
        if self.is_remote or time.monotonic() - self._measured < DISK_CHECK_SECONDS:
            return False
        # Loading the Docker SDK would be billed to every run.
        from runs.runtimes.container import written_bytes

        self._measured = time.monotonic()
        return written_bytes(self.name) > megabytes * MEBIBYTE

    def _receive(self) -> None:
        """Each command takes a round trip, so the next one fetches the files itself."""
        for path in (self.inbox, *self.inbox.rglob("*")):
            path.chmod(path.stat().st_mode | (0o055 if path.is_dir() else 0o044))

    def _start(self, words: list[str], env: dict[str, str], output: BinaryIO) -> Command:
        self.channel.send(Launch(words=words, env=env))
        return _HarborCommand(self, output)


class _HarborCommand(Command):
    def __init__(self, sandbox: _HarborSandbox, output: BinaryIO) -> None:
        self._sandbox, self._output = sandbox, output
        self._is_running = True

    def wait(self, seconds: float) -> int | None:
        self._is_running = False
        message = self._sandbox.channel.receive(seconds)
        if isinstance(message, Ended):
            raise SandboxError(message.failure or message.no_reward or INTERRUPTED)
        if not isinstance(message, Exited):
            self._is_running = True
            return None
        self._output.write(message.output.encode(errors="replace"))
        shutil.rmtree(self._sandbox.inbox / "item", ignore_errors=True)
        if message.failure:
            raise SandboxError(message.failure)
        return message.code

    def exceeded_limit(self) -> str | None:
        """The kernel, or the provider, enforces the other limits."""
        limits = self._sandbox.spec.limits
        return over_disk(limits) if self._sandbox.has_written(limits.disk_mb) else None

    def end(self) -> None:
        if self._is_running:
            self._sandbox.channel.send("end")
        while self._is_running:
            self.wait(WATCH_SECONDS)


def _request(task: HarborTask, sandbox: _HarborSandbox, agent: Agent, folder: Path) -> TrialRequest:
    spec = sandbox.spec
    for path, file in ({f"task/{path}": file for path, file in task.folder.items()} or _as_folder(task, spec)).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(file.content)
        (folder / path).chmod(0o755 if file.executable else 0o644)
    # Harbor wants the folder even where the task names an image, and the modes end up in the sandbox.
    (folder / "task/environment").mkdir(exist_ok=True)
    for made in folder.glob("*/**/"):
        made.chmod(0o755)
    policy = spec.mounts.get(SOCKET_FOLDER)
    return TrialRequest(
        name=sandbox.name,
        folder=folder,
        agent="harness" if callable(agent) else agent,
        mounts={mount.target: mount.source for mount in sandbox.read_only},
        policy=policy and policy / SOCKET_NAME,
        workdir=None if task.folder else task.workdir,
        **task.model_dump(include={"may_build", "networked", "keeps_processes"}),
        **spec.limits.model_dump(include={"seconds", "cpus", "memory_mb", "processes"}),
    )


def _as_folder(task: HarborTask, spec: SandboxSpec) -> Files:
    """A generated task, or one that only places files. Those go in `files`, from where the host uploads them."""
    image = task.image or (None if task.build else spec.image)
    if not (image or task.build):
        raise SandboxError("The task names no image, and nor do the settings of its sandbox.")
    tables: dict[str, dict[str, Any]] = {
        "environment": {"docker_image": image, "env": task.env, "network_mode": "no-network"},
        "verifier": {"timeout_sec": task.tests.seconds, "env": task.tests.env, **_network(task.tests.hosts)},
        "agent": {"timeout_sec": task.solution.seconds, **_network(task.solution.hosts)},
        "solution": {"env": task.solution.env},
    }
    files = {"task.json": File(content=json.dumps(tables).encode())}
    files["task/instruction.md"] = File(content=task.instruction.encode())
    parts = {"task/tests/": task.tests.files, "task/solution/": task.solution.files, "files": task.files}
    parts["task/environment/"] = {} if image else task.build
    return files | {prefix + path: file for prefix, part in parts.items() for path, file in part.items()}


def _network(hosts: list[str]) -> dict[str, Any]:
    if hosts and hosts != ["*"]:
        return {"network_mode": "allowlist", "allowed_hosts": hosts}
    return {"network_mode": "public" if hosts else "no-network"}
