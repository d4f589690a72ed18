"""Grades a reply's Python code by its task's tests."""

import json
import os
import re
import secrets
import subprocess
import sys
import threading
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Any

from environments.graders.grade import GraderFailed
from environments.graders.spec import TestsPart
from runs.runtimes import bubblewrap

TESTER = Path(__file__).parent / "programs" / "tester.py"
# The limit is of processor time, so that a busy machine fails no reply. Code that only waits gets this many times it.
WALL_CLOCK_FACTOR = 6
MAX_RESPONSE_BYTES = 10_000
_FENCED = re.compile(r"```([\w+-]*)[ \t]*\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)


def code_in(answer: str) -> list[str]:
    """Its fenced blocks of Python, or else all of it."""
    blocks = _FENCED.findall(answer.replace("\r\n", "\n"))
    return [code for language, code in blocks if language.lower() in ("", "py", "python", "python3")] or [answer]


def first_failure(answer: str, prompt: str, tests: str, part: TestsPart) -> str | None:
    """None if all tests pass. Each reply gets a new sandbox, which does not show the task set with its solutions."""
    if not tests.strip():
        raise GraderFailed("The task has no tests.")
    program = [sys.executable, "-s", "-B", "-P", "-c", TESTER.read_text("utf-8")]
    variables = {"PATH": os.defpath, "HOME": "/tmp", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}
    flags = bubblewrap.options("/tmp", variables=variables, init=True, anonymous=True, nesting="inner")
    job = {"blocks": code_in(answer), "prompt": prompt, "seconds": ceil(part.timeout_seconds)}
    pipe, token = subprocess.PIPE, secrets.token_hex(16)
    with subprocess.Popen(bubblewrap.command(flags, program), stdin=pipe, stdout=pipe, bufsize=0) as child:
        (deadline := threading.Timer(WALL_CLOCK_FACTOR * ceil(part.timeout_seconds), child.kill)).start()
        try:
            if _exchange(child, job) != {}:
                raise GraderFailed("The sandbox for the tests did not start.")
            if (response := _exchange(child, None)) == {}:
                response = _exchange(child, {"code": tests, "token": token})
            elif response:
                # Only the tests can be at fault, and they have not been sent.
                response.pop("error", None)
        finally:
            deadline.cancel()
            child.kill()
    response = response or {}
    if "error" in response:
        raise GraderFailed(f"{response['error']}.")
    unfinished = f"It exited before the tests had ended, or took over {part.timeout_seconds:g} s"
    return None if response.get("passed") == token else f"{response.get('failed', unfinished)}."


def _exchange(child: subprocess.Popen[bytes], request: dict[str, Any] | None) -> dict[str, Any] | None:
    assert child.stdin and child.stdout
    with suppress(OSError, ValueError, RecursionError):
        if request:
            child.stdin.write(json.dumps(request).encode() + b"\n")
        if isinstance(response := json.loads(child.stdout.readline(MAX_RESPONSE_BYTES)), dict):
            return response
    return None
