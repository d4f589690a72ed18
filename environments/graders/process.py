"""Calls reward functions in a child process, which is replaced when it hangs or dies."""

import json
import os
import select
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from environments.graders.grade import GraderFailed

CALLER = Path(__file__).parent / "programs" / "caller.py"
LOAD_SECONDS = 180.0
WITHOUT_NETWORK = ("unshare", "--user", "--net", "--")


class TimedOut(GraderFailed):
    pass


class GraderProcess:
    def __init__(self, file: Path, host_has_network: bool) -> None:
        self._file, self._host_has_network = file.absolute(), host_has_network
        self._child: subprocess.Popen[bytes] | None = None
        self._home: tempfile.TemporaryDirectory[str] | None = None
        # A file that cannot be loaded is not tried again for every attempt.
        self._broken: str | None = None

    def call(self, request: dict[str, Any], seconds: float) -> list[float | None] | None:
        """A score for each row, or None if the function takes one row at a time."""
        if self._broken:
            raise GraderFailed(self._broken)
        if self._child is None:
            self._start()
        return self._ask(request, seconds, request["function"])

    def stop(self) -> None:
        if child := self._child:
            import psutil

            with suppress(psutil.Error):
                for descendant in psutil.Process(child.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        descendant.kill()
            with suppress(OSError), child:
                child.kill()
        if self._home:
            self._home.cleanup()
        self._child = self._home = None

    def _start(self) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="grader-", ignore_cleanup_errors=True)
        # None of the job's secrets.
        variables = {"PATH": os.environ.get("PATH", os.defpath)}
        variables |= {"HOME": self._home.name, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-s", "-B", str(CALLER)]
        if self._host_has_network:
            # The host may reach its environment's server. A grader may reach nothing.
            command = [*WITHOUT_NETWORK, *command]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=self._home.name, env=variables)
        try:
            self._ask({"load": str(self._file)}, LOAD_SECONDS, "Loading the grader")
        except GraderFailed as failure:
            self._broken = str(failure)
            self.stop()
            raise GraderFailed(self._broken) from None

    def _ask(self, request: dict[str, Any], seconds: float, subject: str) -> list[float | None] | None:
        child = self._child
        assert child and child.stdin and child.stdout
        try:
            child.stdin.write(json.dumps({**request, "seconds": seconds}).encode() + b"\n")
            child.stdin.flush()
            if not select.select([child.stdout], [], [], seconds)[0]:
                self.stop()
                raise TimedOut(f"{subject} took longer than {seconds:g} s.")
            response = json.loads(child.stdout.readline())
        except (OSError, ValueError):
            self.stop()
            raise GraderFailed(f"{subject} ended its process, with code {child.returncode}.") from None
        if "error" in response:
            raise GraderFailed(f"{subject} failed: {response['error']}")
        return response["scores"]
