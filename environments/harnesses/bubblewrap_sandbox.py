"""A rollout's sandbox in bubblewrap. Each command gets namespaces of its own, over the same folders."""

import itertools
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import psutil

from environments.harnesses.plan import Limits
from environments.harnesses.sandbox import INBOX, Command, Sandbox, SandboxError, SandboxSpec, over_disk
from heldout.capture.log import MEBIBYTE
from runs.runtimes import processes
from runs.runtimes.bubblewrap import ISOLATION, KERNEL, SYSTEM, read_only_system
from runs.runtimes.files import disk_usage
from runs.runtimes.process import uses_more_memory

# The worker's Python comes last, for tasks that need one on a host that has no other.
PATH = f"/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin:{Path(sys.executable).parent}"
# The host's, or the sandbox's own. A task cannot have them.
RESERVED = {"/", "/etc", "/proc", "/dev", "/heldout", *(f"/{PurePosixPath(path).parts[1]}" for path in SYSTEM)}
# Bubblewrap runs without `--as-pid-1`, so that its own first process clears away the orphans.
_ISOLATION = (*(option for option in ISOLATION if option != "--as-pid-1"), "--hostname", "sandbox", "--clearenv")
_sandboxes = itertools.count()


def top_folder(path: str) -> str:
    return "/" + "".join(PurePosixPath(os.path.normpath(f"/{path.lstrip('/')}")).parts[1:2])


class BubblewrapSandbox(Sandbox):
    def __init__(self, spec: SandboxSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        self._files = folder / "files"
        if taken := [path for path in spec.writable if top_folder(path) in RESERVED]:
            raise SandboxError(f"In bubblewrap {taken[0]} is the host's, and cannot be written. Use Docker.")
        for path in spec.writable:
            (self._files / os.path.normpath(f"/{path}").lstrip("/")).mkdir(parents=True, exist_ok=True)
        cores, first = sorted(os.sched_getaffinity(0)), next(_sandboxes) * spec.limits.cpus
        self._cores = {cores[(first + each) % len(cores)] for each in range(spec.limits.cpus)}

    def close(self) -> None:
        """No process outlasts its command, so there are only the files, which `open_sandbox` removes."""

    def _start(self, words: list[str], env: dict[str, str], output: BinaryIO) -> Command:
        command = [shutil.which("bwrap") or "bwrap", *self._options({"PATH": PATH} | env), "--", *words]
        marker = {name: value for name, value in os.environ.items() if name == processes.RUN_VARIABLE}
        try:
            child = subprocess.Popen(
                command, env=marker, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise SandboxError(f"Bubblewrap could not be started: {error.strerror}.") from None
        with suppress(ProcessLookupError):
            os.sched_setaffinity(child.pid, self._cores)
        return _Confined(child, self.spec.limits, self._files)

    def _options(self, env: dict[str, str]) -> list[str]:
        options = [*_ISOLATION, *KERNEL]
        # Only whole top folders: a mount point cannot be swapped for a link before the next command.
        for top in sorted(set(map(top_folder, self.spec.writable))):
            options += ["--bind", str(self._files / top[1:]), top]
        options += read_only_system()
        for target, source in {INBOX: self.inbox, **self.spec.mounts}.items():
            options += ["--ro-bind", str(source), target]
        for name, value in env.items():
            options += ["--setenv", name, value]
        return [*options, "--chdir", self.spec.workdir, "--remount-ro", "/"]


class _Confined(Command):
    """Bubblewrap sets no limits, so they are watched."""

    def __init__(self, child: subprocess.Popen[bytes], limits: Limits, files: Path) -> None:
        self._child, self._limits, self._files = child, limits, files
        self._process = psutil.Process(child.pid)

    def wait(self, seconds: float) -> int | None:
        try:
            code = self._child.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        return code if code >= 0 else 128 - code

    def breach(self) -> str | None:
        members = self._members()
        if uses_more_memory(members, self._limits.memory_mb):
            return f"its memory limit of {self._limits.memory_mb} MiB"
        if sum(map(_threads, members)) > self._limits.processes:
            return f"its limit of {self._limits.processes} processes"
        return over_disk(self._limits) if disk_usage(self._files) > self._limits.disk_mb * MEBIBYTE else None

    def end(self) -> None:
        # The kernel ends a namespace's other processes before it lets the first one go.
        members = self._members()
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        self._child.kill()
        self._child.wait()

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
