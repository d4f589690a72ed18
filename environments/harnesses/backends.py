"""A rollout's sandbox in bubblewrap or in Docker."""

import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import psutil

from environments.harnesses.definition import SandboxLimits
from environments.harnesses.sandbox import Command, Sandbox, SandboxError, SandboxSpec, over_disk, private_folder
from heldout.capture.log import MEBIBYTE
from runs.runtimes import bubblewrap, processes
from runs.runtimes.files import disk_usage
from runs.runtimes.job import Mount
from runs.runtimes.process import uses_more_memory

# The worker's Python comes last, for tasks that need one on a host that has no other.
PATH = f"/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin:{Path(sys.executable).parent}"
# The host's, or the sandbox's own. A task cannot have them.
RESERVED = {
    "/",
    "/etc",
    "/proc",
    "/dev",
    "/heldout",
    *(f"/{PurePosixPath(path).parts[1]}" for path in bubblewrap.SYSTEM),
}
# The shell clears away orphans while it waits. When it exits, the kernel ends all the others before bubblewrap returns.
_BUBBLEWRAP_PROCESS = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
# It lasts as long as our connection to its input, so a crash here ends the container. `wait` clears away orphans.
_CONTAINER_PROCESS = ["/bin/sh", "-c", "exec 3<&0; while :; do cat <&3 >/dev/null & wait $! && exit; done"]
# The engine walks the container's files for this.
DISK_CHECK_SECONDS = 5
OUTPUT_SECONDS = 60
_sandboxes = itertools.count()


@contextmanager
def open_sandbox(spec: SandboxSpec) -> Iterator[Sandbox]:
    kind = DockerSandbox if spec.kind == "docker" else BubblewrapSandbox
    with private_folder() as folder, closing(kind(spec, Path(folder))) as sandbox:
        yield sandbox


def top_folder(path: str) -> str:
    return "/" + "".join(PurePosixPath(os.path.normpath(f"/{path.lstrip('/')}")).parts[1:2])


def _bound_folders(spec: SandboxSpec) -> list[str]:
    """The writable top folders, and within them each folder on the way to something of the host's.

    Bubblewrap would follow a link that one command had put there, but a mount point cannot be swapped for one.
    """
    tops = set(map(top_folder, spec.writable))
    ways = {
        str(parent) for path in (*bubblewrap.system_paths(), *spec.mounts) for parent in PurePosixPath(path).parents
    }
    return sorted(tops | {path for path in ways if top_folder(path) in tops})


class BubblewrapSandbox(Sandbox):
    """Each command gets namespaces of its own, over the same folders."""

    def __init__(self, spec: SandboxSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        self._files = folder / "files"
        if taken := [path for path in spec.writable if top_folder(path) in RESERVED]:
            raise SandboxError(f"In bubblewrap {taken[0]} is the host's, and cannot be written. Use Docker.")
        self._bound = _bound_folders(spec)
        for path in (*spec.writable, *self._bound):
            (self._files / os.path.normpath(f"/{path}").lstrip("/")).mkdir(parents=True, exist_ok=True)
        cores, first = sorted(os.sched_getaffinity(0)), next(_sandboxes) * spec.limits.cpus
        self._cores = {cores[(first + each) % len(cores)] for each in range(spec.limits.cpus)}

    def close(self) -> None:
        """No process outlasts its command, so there are only the files, which `open_sandbox` removes."""

    def _start(self, words: list[str], env: dict[str, str], output: BinaryIO) -> Command:
        options = bubblewrap.options(
            self.spec.workdir,
            below=[Mount(self._files / path[1:], path, writable=True) for path in self._bound],
            above=self.read_only,
            variables={"PATH": PATH} | env,
            anonymous=True,
        )
        command = bubblewrap.command(options, [*_BUBBLEWRAP_PROCESS, *words])
        marker = {name: value for name, value in os.environ.items() if name == processes.RUN_VARIABLE}
        # A child starts on the cores of the thread that made it.
        ours = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self._cores)
        try:
            child = subprocess.Popen(
                command, env=marker, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise SandboxError(f"Bubblewrap could not be started: {error.strerror}.") from None
        finally:
            os.sched_setaffinity(0, ours)
        return _BubblewrapCommand(child, self.spec.limits, self._files)


class _BubblewrapCommand(Command):
    """Bubblewrap sets no limits, so usage is polled."""

    def __init__(self, child: subprocess.Popen[bytes], limits: SandboxLimits, files: Path) -> None:
        self._child, self._limits, self._files = child, limits, files
        self._process = psutil.Process(child.pid)

    def wait(self, seconds: float) -> int | None:
        try:
            code = self._child.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if code < 0:
            # Nothing inside can signal bubblewrap itself. A stop request does.
            raise SandboxError(f"The sandbox was ended from outside, by signal {-code}.")
        return code

    def exceeded_limit(self) -> str | None:
        members = self._members()
        if uses_more_memory(members, self._limits.memory_mb):
            return f"its memory limit of {self._limits.memory_mb} MiB"
        if sum(map(_threads, members)) > self._limits.processes:
            return f"its limit of {self._limits.processes} processes"
        return over_disk(self._limits) if disk_usage(self._files) > self._limits.disk_mb * MEBIBYTE else None

    def end(self) -> None:
        while self._child.poll() is None:
            processes.send(self._members(), signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(0.1)

    def _members(self) -> list[psutil.Process]:
        if self._child.returncode is None:
            with suppress(psutil.Error):
                return self._process.children(recursive=True)
        return []


def _threads(process: psutil.Process) -> int:
    try:
        return process.num_threads()
    except psutil.Error:
        return 0


class DockerSandbox(Sandbox):
    """One container, in which each command is executed."""

    def __init__(self, spec: SandboxSpec, folder: Path) -> None:
        # Loading the Docker SDK would be billed to every run.
        from runs.runtimes.container import Container, pulled_image

        super().__init__(spec, folder)
        if not spec.image:
            raise SandboxError("A Docker sandbox needs an image.")
        self.container = Container(
            pulled_image(spec.image, SandboxError)["id"],
            _CONTAINER_PROCESS,
            SandboxError,
            run_id=os.environ.get(processes.RUN_VARIABLE),
            # Tasks are written for root. It has no capability, and can write nowhere on the host.
            user="0:0",
            mounts=self.read_only,
            memory_mb=spec.limits.memory_mb,
            processes=spec.limits.processes,
            cpus=spec.limits.cpus,
            hostname="sandbox",
            tied=True,
        )
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.container.start()
            self.container.run(["mkdir", "-p", *spec.writable])
            on_failure.pop_all()

    def close(self) -> None:
        self.container.remove()

    def _start(self, words: list[str], env: dict[str, str], output: BinaryIO) -> Command:
        return _DockerCommand(self, words, env, output)


class _DockerCommand(Command):
    def __init__(self, sandbox: DockerSandbox, words: list[str], env: dict[str, str], output: BinaryIO) -> None:
        self._container, self._limits, self._checked = sandbox.container, sandbox.spec.limits, time.monotonic()
        self._id, self._copying = self._container.spawn(words, env, sandbox.spec.workdir, output)

    def wait(self, seconds: float) -> int | None:
        self._copying.join(seconds)
        code = self._container.exit_code(self._id)
        if code is None and not self._copying.is_alive():
            time.sleep(seconds / 10)
        return code

    def exceeded_limit(self) -> str | None:
        """The kernel enforces the other limits."""
        if time.monotonic() - self._checked < DISK_CHECK_SECONDS:
            return None
        self._checked = time.monotonic()
        return over_disk(self._limits) if self._container.written_bytes() > self._limits.disk_mb * MEBIBYTE else None

    def end(self) -> None:
        # The signal reaches every process of the container but the first.
        self._container.run(["/bin/sh", "-c", "kill -KILL -1"])
        self._copying.join(OUTPUT_SECONDS)
