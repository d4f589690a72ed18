"""Starts, sandboxes, calls and ends an environment's host process."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import psutil

import heldout
from environments import media
from environments.adapters.registry import BUILT_IN, adapter_class
from environments.episodes import EnvironmentFailure, Traits
from environments.host.wire import MAX_LINE_BYTES, encode, traits_from
from environments.packages.store import Installed
from runs.runtimes import bubblewrap, processes
from runs.runtimes.environment import CERTIFICATES, DEFAULTS, LIBRARIES, inherited
from runs.runtimes.job import Mount
from runs.runtimes.processes import RUN_VARIABLE

ROOT = Path(__file__).parents[2]
PACKAGES = (ROOT / "environments", ROOT / "runs", Path(heldout.__file__).parent)
NO_SANDBOX = "No sandbox is available here. Install bubblewrap, and allow it to create user namespaces."

CLOSING_SECONDS = 10
KEPT_OUTPUT_BYTES = 300

# Importing a library can take long on a busy machine.
OPENING_SECONDS = 180

Answer = dict[str, Any]


@cache
def is_available() -> bool:
    return bubblewrap.is_available()


def confined(
    command: Sequence[str],
    *,
    network: bool = False,
    readable: Iterable[str | Path] = (),
    writable: Iterable[str | Path] = (),
    nests: bool = False,
) -> list[str]:
    """The command in a sandbox that shows the system and this Python, read-only. Start it with `environment()`.

    Paths stay the same inside, and it begins in an empty /tmp of its own.
    It ends, with all that it has started, when the thread that started it does.
    """
    shown = [Mount(path, str(path)) for path in (*_python_paths(), *map(Path, readable)) if path.exists()]
    shown += [Mount(Path(path), str(path), writable=True) for path in writable]
    flags = bubblewrap.options("/tmp", above=shown, network=network, init=True, nesting="outer" if nests else None)
    return bubblewrap.command(flags, command)


def environment(variables: Mapping[str, str] | None = None, *, home: str = "/tmp") -> dict[str, str]:
    """No secret and no setting of the console's. It keeps the run's id, by which the worker finds what is left."""
    programs = os.pathsep.join((str(Path(sys.executable).parent), "/usr/local/bin", os.defpath))
    places = {"PATH": programs, "HOME": home, "TMPDIR": home, "LANG": "C.UTF-8", "TZ": "UTC"}
    # Idle threads of numerical libraries would take the trainer's cores.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    python = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(_search_path()), "PYTHONNOUSERSITE": "1"}
    chosen = DEFAULTS | inherited(*CERTIFICATES, *LIBRARIES) | places | threads | dict(variables or {})
    return chosen | python | inherited(RUN_VARIABLE)


def _search_path() -> list[str]:
    return [path for path in dict.fromkeys(sys.path) if Path(path).is_absolute()]


def _python_paths() -> list[Path]:
    """A checkout, like the current folder, may hold the console's data. So only its packages are shown."""
    prefixes = (sys.prefix, sys.base_prefix)
    outside = [Path(path) for path in _search_path() if not any(map(Path(path).is_relative_to, prefixes))]
    return [*(path for path in outside if path not in (ROOT, Path.cwd())), *PACKAGES]


class HostProcess:
    """Any number of threads may be in `call` at once. Each waits for its own answer only."""

    def __init__(
        self,
        traits: Traits,
        *,
        confine: bool,
        inputs: Path | None = None,
        package: Installed | None = None,
        media_folder: Path | None = None,
    ) -> None:
        self._socket, theirs = socket.socketpair()
        self._numbers = count()
        self._waiting: dict[int, Future[Answer]] = {}
        self._sending, self._ending = threading.Lock(), threading.RLock()
        # Why the process is gone, once it is.
        self.lost: str | None = None
        self._output = b""
        self._home = None if confine else tempfile.TemporaryDirectory(prefix="host-", ignore_cleanup_errors=True)
        python = str(package.python) if package else sys.executable
        command = [python, "-P", "-m", "environments.host.server", str(theirs.fileno())]
        readable: list[str | Path] = [*traits.readable, *_with_linked(inputs)]
        variables = traits.variables | ({"HELDOUT_INPUTS": str(inputs)} if inputs else {})
        # Only an open environment has one. A worker's own would be common to all the teams whose code it checks.
        shared = [media_folder] if media_folder else []
        variables |= {media.FOLDER_VARIABLE: str(media_folder)} if media_folder else {}
        nests = traits.executes_replies
        # A package never shares the host's network.
        self._port = bubblewrap.ProxyPort(package.proxy) if package else None
        if package and self._port:
            command = self._port.before(command)
            command = package.confined(command, readable=readable, writable=shared, variables=variables, nests=nests)
            variables = inherited(RUN_VARIABLE)
        else:
            variables = environment(variables, home=self._home.name if self._home else "/tmp")
            if confine:
                command = confined(
                    command, network=traits.needs_network, readable=readable, writable=shared, nests=nests
                )
        started: Future[subprocess.Popen[bytes]] = Future()
        self._parent_thread = threading.Thread(
            target=self._run_child, args=[command, variables, theirs, started], daemon=True
        )
        with theirs:
            self._parent_thread.start()
            self._child = started.result()
        threading.Thread(target=self._read, daemon=True).start()

    def call(self, name: str, arguments: dict[str, Any], seconds: float, threads: int = 1) -> Answer:
        """The answer has a `value` or an `error`. With `threads` above 1, the host makes the call in a pool."""
        return self.wait(self.send(name, arguments, seconds, threads), seconds)

    def send(self, name: str, arguments: dict[str, Any], seconds: float, threads: int = 1) -> Future[Answer]:
        answer: Future[Answer] = Future()
        with self._ending:
            if self.lost:
                answer.set_result({"error": self.lost})
                return answer
            self._waiting[number := next(self._numbers)] = answer
        request = encode({"number": number, "call": name, "arguments": arguments, "threads": threads})
        # `wait` says what became of a process that does not listen.
        with self._sending, suppress(OSError):
            # A timeout on the socket object would hold for the reading thread too.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(seconds) + 1, 0))
            self._socket.sendall(request)
        return answer

    def wait(self, answer: Future[Answer], seconds: float) -> Answer:
        with suppress(TimeoutError):
            return answer.result(seconds)
        self.end(timeout=0, cause=f"did not answer in {seconds:g} seconds")
        return answer.result()

    def go_offline(self) -> None:
        """A package's downloads end here."""
        if self._port:
            self._port.close()

    def end(self, timeout: float = CLOSING_SECONDS, cause: str | None = "was closed") -> None:
        """Fails the calls that are under way. With no `cause`, the process has crashed."""
        with self._ending:
            if not self.lost:
                self._kill(timeout)
                self.lost = f"The environment {cause}." if cause else self._crash()
            while self._waiting:
                self._waiting.popitem()[1].set_result({"error": self.lost})

    def _read(self) -> None:
        cause = None
        try:
            with self._socket.makefile("rb") as lines:
                while (line := lines.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                    answer = json.loads(line)
                    with self._ending:
                        self._waiting.pop(answer["number"]).set_result(answer)
            cause = f"sent more than {MAX_LINE_BYTES >> 20} MiB at once" if len(line) == MAX_LINE_BYTES else None
        except (ValueError, TypeError, KeyError, RecursionError):
            cause = "sent something unreadable"
        except OSError:
            pass
        self.end(timeout=0 if cause else 1, cause=cause)

    def _kill(self, timeout: float) -> None:
        """With its socket closed, the host closes its episodes and exits. After `timeout` seconds it is killed."""
        descendants: list[psutil.Process] = []
        if self._child.poll() is None:
            with suppress(psutil.Error):
                descendants = psutil.Process(self._child.pid).children(recursive=True)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        processes.send(descendants, signal.SIGKILL)
        self._child.wait()
        self._parent_thread.join(1)
        self.go_offline()
        if self._home:
            self._home.cleanup()

    def _run_child(
        self, command: list[str], variables: dict[str, str], theirs: socket.socket, started: Future[Any]
    ) -> None:
        """The kernel kills the host when the thread that started it ends, so that is a thread of its own."""
        try:
            child = subprocess.Popen(
                command,
                cwd=self._home.name if self._home else "/tmp",
                env=variables,
                stdin=subprocess.DEVNULL,
                # Never the job's own output, where a line that a reply had printed could pass for an event.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[each.fileno() for each in (theirs, self._port) if each],
                start_new_session=True,
            )
        except OSError as error:
            started.set_exception(EnvironmentFailure(f"The environment's process could not be started: {error}."))
            return
        started.set_result(child)
        assert child.stdout is not None
        with child.stdout:
            while block := child.stdout.read(65536):
                self._output = (self._output + block)[-KEPT_OUTPUT_BYTES:]
        child.wait()

    def _crash(self) -> str:
        code = self._child.returncode
        sentence = f"The environment's process ended with status {code if code >= 0 else 128 - code}."
        lines = self._output.decode(errors="replace").strip().splitlines()
        return f"{sentence} Its last output: {lines[-1]}" if lines else sentence


def _with_linked(folder: Path | None) -> list[Path]:
    """An input that is a folder of the operator's is a link."""
    if folder is None or not folder.is_dir():
        return []
    return [folder, *(path.resolve() for path in folder.iterdir() if path.is_symlink())]


def traits_of(adapter: str, name: str, settings: dict[str, Any], package: Installed | None = None) -> Traits:
    """Asks an adapter what it needs, before its host is started."""
    if adapter in BUILT_IN:
        return adapter_class(adapter).declare(name, settings)
    # A third party's code must not run in the caller, which may be the web process.
    host = HostProcess(Traits(), confine=bool(package), package=package)
    arguments = {"adapter": adapter, "name": name, "settings": settings}
    answer = host.call("declare", arguments, OPENING_SECONDS)
    host.end()
    if "error" in answer:
        raise EnvironmentFailure(answer["error"])
    traits = traits_from(answer["value"])
    # A team's own adapter does not choose which of the worker's files it sees.
    return replace(traits, readable=()) if package else traits


class Connection:
    """Keeps an open environment in a host process, and starts another when that one is lost."""

    def __init__(
        self, opening: dict[str, Any], traits: Traits, inputs: Path | None, package: Installed | None = None
    ) -> None:
        # A lost process may be replaced from another thread.
        self._package, self._media_folder = package, media.folder()
        self._opening, self._declared, self._inputs = opening | {"traits": traits}, traits, inputs
        self._refined: Traits | None = None
        self._lock = threading.Lock()
        # Counts the processes. An episode of an earlier generation is no longer in the host.
        self._generation = 0
        # Whether its answer to `open` has been read.
        self._is_heard = False
        self._launch()

    @property
    def traits(self) -> Traits:
        """The first use waits for the environment to open. If it cannot, the next call says why."""
        if self._refined is None:
            with suppress(EnvironmentFailure):
                self.ready()
            self._refined = self._refined or self._declared
        return self._refined

    def holds(self, generation: int) -> bool:
        return generation == self._generation and not self._host.lost

    def ready(self) -> tuple[HostProcess, int]:
        """The process and its generation. Raises `EnvironmentFailure` if the environment cannot open."""
        with self._lock:
            if self._host.lost and self._is_heard:
                self._launch()
            if not self._is_heard:
                seconds = max(OPENING_SECONDS, self._declared.timeout_seconds)
                answer, self._is_heard = self._host.wait(self._opened, seconds), True
                if "error" in answer:
                    self._host.end(timeout=0)
                    raise EnvironmentFailure(answer["error"])
                self._refined = traits_from(answer["value"])
                if not self._declared.needs_network:
                    self._host.go_offline()
            return self._host, self._generation

    def close(self) -> None:
        self._host.end(CLOSING_SECONDS if self._is_heard else 0)
        self._is_heard = True

    def copy(self) -> "Connection":
        return Connection(self._opening, self._declared, self._inputs, self._package)

    def _launch(self) -> None:
        self._generation += 1
        self._host = HostProcess(
            self._declared,
            confine=is_available(),
            inputs=self._inputs,
            package=self._package,
            media_folder=self._media_folder,
        )
        self._opened, self._is_heard = self._host.send("open", self._opening, OPENING_SECONDS), False
