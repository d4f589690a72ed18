"""Jobs for tests of the run lifecycle, and ways to see what became of them."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from runs.runtimes import processes

SAVES = "trap 'echo saved >checkpoint; exit' TERM"
# Shell lines after which a job ignores SIGTERM, and has a child in a session of its own that does too.
STUBBORN = "trap '' TERM; setsid sleep 600 &"


def event_line(task_id):
    event = {"kind": "task_completed", "phase": "baseline", "task_id": task_id, "outcome": "passed"}
    return f"heldout.event {json.dumps(event)}"


def outputs_of(api, run):
    return {row["path"]: row for row in api.rows(f"runs/{run['id']}/outputs/")}


def processes_of(run):
    return processes.marked(run["id"])


@contextmanager
def small_file_system(folder, megabytes):
    """A disk that a test may fill."""
    folder.mkdir(parents=True, exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("Mounting a small file system needs root.")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
