"""One host process, from its start to the end of everything that it started."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from environments.episodes import EnvironmentFailure, Traits
from environments.host import sandbox
from environments.host.wire import MAX_LINE_BYTES, encode
from runs.runtimes import processes

CLOSING_SECONDS = 10
KEPT_OUTPUT_BYTES = 300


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
            command = sandbox.confined(command, network=traits.needs_network, readable=readable)
        variables = traits.variables | ({"HELDOUT_INPUTS": str(inputs)} if inputs else {})
        started: Future[subprocess.Popen[bytes]] = Future()
        self._keeper = threading.Thread(target=self._keep, args=[command, variables, theirs, started], daemon=True)
        with theirs:
            self._keeper.start()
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
        self.end(patience=0 if cause else 1)
        raise HostLost(f"The environment {cause}." if cause else self._crash())

    def end(self, patience: float = CLOSING_SECONDS) -> None:
        """With its socket closed, the host closes its episodes and exits. After `patience` seconds it is made to."""
        family: list[psutil.Process] = []
        if self._child.poll() is None:
            with suppress(psutil.Error):
                family = psutil.Process(self._child.pid).children(recursive=True)
        self._lines.close()
        self._socket.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(patience)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        processes.send(family, signal.SIGKILL)
        self._child.wait()
        self._keeper.join(1)
        if self._home:
            self._home.cleanup()

    def _keep(self, command: list[str], variables: dict[str, str], theirs: socket.socket, started: Future[Any]) -> None:
        """The kernel kills the host when the thread that started it ends, so that is a thread of its own."""
        home = self._home.name if self._home else "/tmp"
        try:
            child = subprocess.Popen(
                command,
                cwd=home,
                env=sandbox.environment(variables, home=home),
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
