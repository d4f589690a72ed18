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


class TimedOut(GraderFailed):
    pass


class GraderProcess:
    def __init__(self, file: Path) -> None:
        self._file = file.absolute()
        self._child: subprocess.Popen[bytes] | None = None
        self._home: tempfile.TemporaryDirectory[str] | None = None
        # A file that cannot be loaded is not tried again for every attempt.
        self._broken: str | None = None

    def call(self, function: str, row: dict[str, Any], seconds: float) -> float | None:
        if self._broken:
            raise GraderFailed(self._broken)
        if self._child is None:
            self._start()
        return self._ask({"function": function, "row": row}, seconds, function)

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
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=self._home.name, env=variables)
        try:
            self._ask({"load": str(self._file)}, LOAD_SECONDS, "Loading the grader")
        except GraderFailed as failure:
            self._broken = str(failure)
            self.stop()
            raise GraderFailed(self._broken) from None

    def _ask(self, request: dict[str, Any], seconds: float, subject: str) -> float | None:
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
        return response["value"]
