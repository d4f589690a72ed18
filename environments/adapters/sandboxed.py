"""A program that runs what a model writes, in a sandbox inside the host's. It sees no task and no other episode."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from environments.episodes import EnvironmentFailure
from runs.runtimes import bubblewrap
from runs.runtimes.job import Mount

MAX_ANSWER_BYTES = 16 * 1024 * 1024
# Importing a library can take long on a busy machine.
STARTING_SECONDS = 180
VARIABLES = {
    "PATH": os.pathsep.join((str(Path(sys.executable).parent), "/usr/local/bin", os.defpath)),
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class ProgramEnded(EnvironmentFailure):
    """It crashed, took too long or wrote something unreadable, and is gone."""


class SandboxedProgram:
    """It reads a JSON object on each line and answers with one. The first is `setup`."""

    def __init__(self, file: Path, setup: dict[str, Any], mounts: Iterable[Mount] = ()) -> None:
        shown = [*mounts, Mount(file, str(file))]
        flags = bubblewrap.options("/tmp", above=shown, variables=VARIABLES, init=True, anonymous=True, nesting="inner")
        command = bubblewrap.command(flags, [sys.executable, "-u", "-s", "-P", str(file)])
        with tempfile.TemporaryFile() as errors:
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
            try:
                self.ask(setup, STARTING_SECONDS)
            except ProgramEnded:
                errors.seek(0)
                last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise EnvironmentFailure(f"The episode's sandbox did not start. {last:.500}".strip()) from None

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        assert self._child.stdin and self._child.stdout
        (deadline := threading.Timer(seconds, self._child.kill)).start()
        try:
            with suppress(OSError, ValueError, RecursionError):
                self._child.stdin.write(json.dumps(request).encode() + b"\n")
                self._child.stdin.flush()
                if isinstance(answer := json.loads(self._child.stdout.readline(MAX_ANSWER_BYTES)), dict):
                    return answer
        finally:
            deadline.cancel()
        self.close()
        raise ProgramEnded(f"The episode's sandbox ended, or did not answer in {seconds:g} seconds.")

    def close(self) -> None:
        """Whatever it has started ends with it."""
        with suppress(OSError), self._child:
            self._child.kill()
