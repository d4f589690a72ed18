"""A job's processes: its process group and, on Linux, whatever left the group but still carries the job's mark."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from heldout.capture.open_files import processes_with

MARK = "HELDOUT_JOB"


def marked(job_name: str) -> list[int]:
    return processes_with(MARK, job_name)


def signal_job(group: int, job_name: str, number: int) -> None:
    """Each process gets the signal once, since a second one often means "stop at once"."""
    with suppress(OSError):
        os.killpg(group, number)
    for pid in marked(job_name):
        with suppress(OSError):
            if os.getpgid(pid) != group:
                os.kill(pid, number)


def any_left(group: int, job_name: str) -> bool:
    # Where there is no /proc, the group is all that can be seen. Where there is, the group would count the dead too.
    if Path("/proc/self/environ").exists():
        return bool(marked(job_name))
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True
