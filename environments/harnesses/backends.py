"""A rollout's sandbox in bubblewrap. Files last from one command to the next, and processes do not."""

import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import psutil

from environments.harbor.network import task_proxy
from environments.harnesses.definition import SandboxLimits
from environments.harnesses.sandbox import INBOX, Command, Sandbox, SandboxError, SandboxSpec, over_disk, private_folder
from heldout.capture.log import MEBIBYTE
from runs.runtimes import bubblewrap, processes
from runs.runtimes.environment import CERTIFICATES, inherited
from runs.runtimes.files import disk_usage
from runs.runtimes.job import Mount
from runs.runtimes.process import uses_more_memory

# The worker's Python comes last, for tasks that need one on a host that has no other.
PATH = f"/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin:{Path(sys.executable).parent}"
# The host's, or the sandbox's own. A task cannot write there.
RESERVED = {"/proc", "/dev", "/heldout", *(f"/{PurePosixPath(path).parts[1]}" for path in bubblewrap.SYSTEM)}
# The shell clears away orphans while it waits. When it exits, the kernel ends all the others before bubblewrap returns.
_BUBBLEWRAP_PROCESS = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
_sandboxes = itertools.count()


@contextmanager
def open_sandbox(spec: SandboxSpec) -> Iterator["BubblewrapSandbox"]:
    with private_folder() as folder:
        yield BubblewrapSandbox(spec, Path(folder))


def top_folder(path: str) -> str:
    return "/" + "".join(PurePosixPath(os.path.normpath(f"/{path.lstrip('/')}")).parts[1:2])


def _bound_folders(spec: SandboxSpec) -> list[str]:
    """/tmp, and each folder on the way to something of the host's.

    Bubblewrap would follow a link that one command had put there, but a mount point cannot be swapped for one.
    """
    mounted = (*bubblewrap.system_paths(), INBOX, *spec.mounts)
    ways = {str(parent) for path in mounted for parent in PurePosixPath(path).parents}
    return sorted({"/tmp", *ways} - {"/"})


class BubblewrapSandbox(Sandbox):
    """Each command gets namespaces of its own, over the same folders."""

    # Those that the next commands may reach, through the filtering proxy.
    hosts: Sequence[str] = ()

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

    def _start(self, words: list[str], env: dict[str, str], output: BinaryIO) -> Command:
        hosts, connected = self.hosts, ExitStack()
        ports = [connected.enter_context(bubblewrap.ProxyPort(task_proxy(lambda: hosts)))] if hosts else []
        network = bubblewrap.PROXY_VARIABLES | inherited(*CERTIFICATES) if hosts else {}
        options = bubblewrap.options(
            self.spec.workdir,
            root=self._files,
            below=[Mount(self._files / path[1:], path, writable=True) for path in self._bound],
            above=self.read_only,
            variables={"PATH": PATH, "USER": "agent"} | network | env,
            anonymous=True,
        )
        command = bubblewrap.command(options, [*_BUBBLEWRAP_PROCESS, *(ports[0].before(words) if ports else words)])
        marker = {name: value for name, value in os.environ.items() if name == processes.RUN_VARIABLE}
        # A child starts on the cores of the thread that made it.
        ours = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self._cores)
        try:
            child = subprocess.Popen(
                command,
                env=marker,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                pass_fds=[port.fileno() for port in ports],
            )
        except OSError as error:
            connected.close()
            raise SandboxError(f"Bubblewrap could not be started: {error.strerror}.") from None
        finally:
            os.sched_setaffinity(0, ours)
        return _BubblewrapCommand(child, self.spec.limits, self._files, connected)


class _BubblewrapCommand(Command):
    """Bubblewrap sets no limits, so usage is polled."""

    def __init__(
        self, child: subprocess.Popen[bytes], limits: SandboxLimits, files: Path, connected: ExitStack
    ) -> None:
        self._child, self._limits, self._files, self._connected = child, limits, files, connected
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
        self._connected.close()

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
