"""The sandbox of one rollout, as a harness meets it: files go in, and commands run within limits."""

import os
import shutil
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from environments.harnesses.definition import SandboxKind, SandboxLimits
from heldout.capture.log import MEBIBYTE
from runs.runtimes.environment import ROLLOUTS_VARIABLE
from runs.runtimes.job import Mount

HOME = "/home/agent"
# Where a sandbox sees what is being handed to it.
INBOX = "/heldout/inbox"
WRITABLE = ("/tmp", "/home", "/app", "/workspace", "/logs", "/tests", "/solution", "/root", "/opt", "/var/tmp")
KEPT_OUTPUT_BYTES = 64 * 1024
INTERRUPTED = "The rollout was interrupted."
COPY_SECONDS = 300
WATCH_SECONDS = 0.2
# Measuring processes and files costs far more than reading a clock.
USAGE_CHECK_SECONDS = 1

# Names a limit of the caller's own, once the command has reached it.
Watch = Callable[[], str | None]


class SandboxError(Exception):
    """The sandbox itself failed. That makes an attempt an error, and never a wrong answer."""


@dataclass(frozen=True)
class SandboxSpec:
    kind: SandboxKind = "bubblewrap"
    limits: SandboxLimits = field(default_factory=SandboxLimits)
    workdir: str = "/app"
    # For tasks that name none. Bubblewrap has the host's programs.
    image: str | None = None
    # Folders to make, besides the working directory and WRITABLE.
    folders: Sequence[str] = ()
    # Paths of the host, by where the sandbox sees them. They are read-only.
    mounts: Mapping[str, Path] = field(default_factory=dict)
    # Setting it interrupts the sandbox, also while it is starting.
    interrupted: threading.Event | None = None

    @property
    def writable(self) -> list[str]:
        return [*WRITABLE, HOME, self.workdir, *self.folders]


@dataclass(frozen=True)
class Finished:
    # None if it was killed at a limit.
    exit_code: int | None
    # The end of what it printed, on either stream.
    output: str
    # As in "its time limit of 60 s".
    limit: str | None = None


@dataclass(frozen=True)
class Turn:
    """What an agent is given for one step of a task."""

    step: int
    instruction: str
    env: Mapping[str, str] = field(default_factory=dict)
    # As in task.toml.
    mcp_servers: Sequence[Mapping[str, Any]] = ()
    skills_dir: str | None = None


class Command(ABC):
    """One command and all that it starts."""

    @abstractmethod
    def wait(self, seconds: float) -> int | None:
        """The exit code, or None if it is still running after so long."""

    @abstractmethod
    def exceeded_limit(self) -> str | None:
        """The limit that it is over, other than time."""

    @abstractmethod
    def end(self) -> None:
        """Returns when its last process is gone."""


class Sandbox(ABC):
    """It has no variable of ours. Use it from one thread, but for `interrupt`."""

    home = HOME
    # On another machine, where its mounts are copies and no socket of ours can be reached.
    is_remote = False

    def __init__(self, spec: SandboxSpec, folder: Path) -> None:
        self.spec, self.folder, self.inbox = spec, folder, folder / "inbox"
        self._interrupted = spec.interrupted or threading.Event()
        self.inbox.mkdir()

    def run(
        self,
        command: str | Sequence[str],
        seconds: float,
        env: Mapping[str, str] | None = None,
        watch: Watch | None = None,
    ) -> Finished:
        """Words, or a line for `sh -c`, in the working directory."""
        with tempfile.TemporaryFile(dir=self.folder) as output:
            code, limit = self._run(command, seconds, env or {}, watch, output)
            output.seek(max(output.seek(0, os.SEEK_END) - KEPT_OUTPUT_BYTES, 0))
            return Finished(code, output.read().decode(errors="replace"), limit)

    def write(self, files: Mapping[str, bytes], executable: bool = False) -> None:
        """Contents by absolute path."""
        for target, content in files.items():
            path = self.inbox / "item" / PurePosixPath(os.path.normpath(target)).relative_to("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(0o755 if executable else 0o644)
        if files:
            self._receive()

    def read(self, path: str, max_bytes: int = MEBIBYTE) -> bytes | None:
        """The start of a plain file, or None if there is none."""
        with tempfile.TemporaryFile(dir=self.folder) as output:
            command = ["sh", "-c", '[ -f "$1" ] && head -c "$2" "$1"', "sh", path, str(max_bytes)]
            code, _ = self._run(command, COPY_SECONDS, {}, None, output)
            output.seek(0)
            return output.read(max_bytes) if code == 0 else None

    def interrupt(self) -> None:
        """From any thread: the running command, and each later one, ends with a SandboxError."""
        self._interrupted.set()

    @property
    def read_only(self) -> list[Mount]:
        return [Mount(source, target) for target, source in {INBOX: self.inbox, **self.spec.mounts}.items()]

    @abstractmethod
    def _start(self, words: list[str], env: dict[str, str], output: BinaryIO) -> Command: ...

    def _receive(self) -> None:
        """The copy is made inside, where a link that the agent has left leads nowhere on the host."""
        try:
            done = self.run(f"cp -RPf {INBOX}/item/. /", COPY_SECONDS)
        finally:
            shutil.rmtree(self.inbox / "item")
        if done.exit_code != 0:
            raise SandboxError(f"Files could not be copied into the sandbox: {done.limit or done.output.strip()}")

    def _run(
        self,
        command: str | Sequence[str],
        seconds: float,
        env: Mapping[str, str],
        watch: Watch | None,
        output: BinaryIO,
    ) -> tuple[int | None, str | None]:
        if self._interrupted.is_set():
            raise SandboxError(INTERRUPTED)
        words = ["sh", "-c", command] if isinstance(command, str) else list(command)
        deadline, checked = time.monotonic() + seconds, time.monotonic()
        running = self._start(words, {"HOME": self.home, "LANG": "C.UTF-8", **env}, output)
        try:
            while (code := running.wait(WATCH_SECONDS)) is None and not self._interrupted.is_set():
                limit = over_time(seconds) if time.monotonic() > deadline else watch and watch()
                if not limit and time.monotonic() - checked > USAGE_CHECK_SECONDS:
                    limit, checked = self._exceeded_limit(running, output), time.monotonic()
                if limit:
                    return None, limit
        finally:
            running.end()
        if self._interrupted.is_set():
            raise SandboxError(INTERRUPTED)
        return code, None

    def _exceeded_limit(self, running: Command, output: BinaryIO) -> str | None:
        printed = os.fstat(output.fileno()).st_size
        return (
            over_disk(self.spec.limits) if printed > self.spec.limits.disk_mb * MEBIBYTE else running.exceeded_limit()
        )


def over_time(seconds: float) -> str:
    return f"its time limit of {seconds:g} s"


def over_disk(limits: SandboxLimits) -> str:
    return f"its disk limit of {limits.disk_mb} MiB"


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """In a run it is inside the run's folder, which is removed even after a crash."""
    parent = os.environ.get(ROLLOUTS_VARIABLE)
    return tempfile.TemporaryDirectory(prefix="heldout-rollout-", dir=parent, ignore_cleanup_errors=True)
