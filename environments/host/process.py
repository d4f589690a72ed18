"""Starts, sandboxes, calls and ends an environment's host process."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

import heldout
from environments.adapters.registry import BUILT_IN, adapter_class
from environments.episodes import EnvironmentFailure, Traits
from environments.host.wire import MAX_LINE_BYTES, encode, traits_from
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
) -> list[str]:
    """The command in a sandbox that shows the system and this Python, read-only. Start it with `environment()`.

    Paths stay the same inside, and it begins in an empty /tmp of its own.
    It ends, with all that it has started, when the thread that started it does.
    """
    shown = [Mount(path, str(path)) for path in (*_python_paths(), *map(Path, readable)) if path.exists()]
    shown += [Mount(Path(path), str(path), writable=True) for path in writable]
    return bubblewrap.command(bubblewrap.options("/tmp", above=shown, network=network, init=True), command)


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


class HostLost(EnvironmentFailure):
    """The process crashed or hung, and is gone."""


class HostProcess:
    def __init__(self, traits: Traits, *, confine: bool, inputs: Path | None = None) -> None:
        self._socket, theirs = socket.socketpair()
        self._lines = self._socket.makefile("rb")
        self._output = b""
        self._home = None if confine else tempfile.TemporaryDirectory(prefix="host-", ignore_cleanup_errors=True)
        command = [sys.executable, "-P", "-m", "environments.host.server", str(theirs.fileno())]
        if confine:
            readable: list[str | Path] = [*traits.readable, *_with_linked(inputs)]
            command = confined(command, network=traits.needs_network, readable=readable)
        variables = traits.variables | ({"HELDOUT_INPUTS": str(inputs)} if inputs else {})
        started: Future[subprocess.Popen[bytes]] = Future()
        self._parent_thread = threading.Thread(
            target=self._run_child, args=[command, variables, theirs, started], daemon=True
        )
        with theirs:
            self._parent_thread.start()
            self._child = started.result()

    def send(self, request: dict[str, Any], seconds: float) -> None:
        # The next `receive` says what became of a process that does not listen.
        with suppress(OSError):
            self._socket.settimeout(seconds)
            self._socket.sendall(encode(request))

    def receive(self, seconds: float) -> dict[str, Any]:
        try:
            self._socket.settimeout(seconds)
            line = self._lines.readline(MAX_LINE_BYTES)
            if line.endswith(b"\n"):
                return dict(json.loads(line))
            cause = f"sent more than {MAX_LINE_BYTES >> 20} MiB at once" if len(line) == MAX_LINE_BYTES else None
        except TimeoutError:
            cause = f"did not answer in {seconds:g} seconds"
        except (ValueError, TypeError):
            cause = "sent something unreadable"
        except OSError:
            cause = None
        self.end(timeout=0 if cause else 1)
        raise HostLost(f"The environment {cause}." if cause else self._crash())

    def end(self, timeout: float = CLOSING_SECONDS) -> None:
        """With its socket closed, the host closes its episodes and exits. After `timeout` seconds it is killed."""
        descendants: list[psutil.Process] = []
        if self._child.poll() is None:
            with suppress(psutil.Error):
                descendants = psutil.Process(self._child.pid).children(recursive=True)
        self._lines.close()
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        processes.send(descendants, signal.SIGKILL)
        self._child.wait()
        self._parent_thread.join(1)
        if self._home:
            self._home.cleanup()

    def _run_child(
        self, command: list[str], variables: dict[str, str], theirs: socket.socket, started: Future[Any]
    ) -> None:
        """The kernel kills the host when the thread that started it ends, so that is a thread of its own."""
        home = self._home.name if self._home else "/tmp"
        try:
            child = subprocess.Popen(
                command,
                cwd=home,
                env=environment(variables, home=home),
                stdin=subprocess.DEVNULL,
                # Never the job's own output, where a line that a reply had printed could pass for an event.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[theirs.fileno()],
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


def traits_of(adapter: str, name: str, settings: dict[str, Any]) -> Traits:
    """Asks an adapter what it needs, before its host is started."""
    if adapter in BUILT_IN:
        return adapter_class(adapter).declare(name, settings)
    # A third party's code must not run in the caller, which may be the web process.
    host = HostProcess(Traits(), confine=False)
    arguments = {"adapter": adapter, "name": name, "settings": settings}
    host.send({"call": "declare", "arguments": [arguments]}, OPENING_SECONDS)
    answer = host.receive(OPENING_SECONDS)
    host.end()
    if "error" in answer:
        raise EnvironmentFailure(answer["error"])
    return traits_from(answer["value"])


class Connection:
    """Makes calls on a host process, and starts another when that one is lost."""

    def __init__(self, opening: dict[str, Any], traits: Traits, inputs: Path | None) -> None:
        self._opening, self._declared, self._inputs = opening | {"traits": traits}, traits, inputs
        self._refined: Traits | None = None
        self._host: HostProcess | None = None
        self._is_ready = False
        # Counts the processes that have ended. An episode of an earlier generation is no longer in the host.
        self.generation = 0
        self._launch()

    @property
    def traits(self) -> Traits:
        """The first use waits for the environment to open. If it cannot, the next call says why."""
        if self._refined is None:
            with suppress(EnvironmentFailure):
                self._ready()
            self._refined = self._refined or self._declared
        return self._refined

    def _ready(self) -> HostProcess:
        host = self._host or self._launch()
        if not self._is_ready:
            answer = self._receive(host, OPENING_SECONDS)
            if "error" in answer:
                self.close()
                raise EnvironmentFailure(answer["error"])
            self._refined, self._is_ready = traits_from(answer["value"]), True
        return host

    def call(self, name: str, arguments: list[dict[str, Any]], threads: int, timeouts: int = 1) -> dict[int, Answer]:
        """Each answer has a `value` or an `error`. A call that had not begun when the process was lost has none.

        A call may take the environment's timeout `timeouts` times over.
        """
        answers: dict[int, Answer] = {}
        try:
            host = self._ready()
        except EnvironmentFailure as failure:
            return {index: {"error": str(failure)} for index in range(len(arguments))}
        try:
            request = {"call": name, "arguments": arguments, "threads": threads}
            for answer in self._answers(host, request, timeouts * self.traits.timeout_seconds):
                answers[answer["index"]] = answer
        except HostLost as lost:
            unanswered = [index for index in range(len(arguments)) if index not in answers]
            answers |= {index: {"error": str(lost)} for index in unanswered[:threads]}
        return answers

    def close(self) -> None:
        if self._host and self._is_ready:
            self._host.end()
        elif self._host:
            self._host.end(timeout=0)
        self._forget()

    def _answers(self, host: HostProcess, request: dict[str, Any], seconds: float) -> Iterator[Answer]:
        host.send(request, seconds)
        for _ in request["arguments"]:
            yield self._receive(host, seconds)

    def _receive(self, host: HostProcess, seconds: float) -> Answer:
        try:
            return host.receive(seconds)
        except HostLost:
            self._forget()
            raise

    def _launch(self) -> HostProcess:
        self._host = HostProcess(self._declared, confine=is_available(), inputs=self._inputs)
        self._host.send({"call": "open", "arguments": [self._opening]}, OPENING_SECONDS)
        return self._host

    def _forget(self) -> None:
        self._host, self._is_ready = None, False
        self.generation += 1
