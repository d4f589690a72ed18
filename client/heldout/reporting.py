"""The job's side of the event protocol. docs/events.md is the reference."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heldout.encoding import number, scalar, to_json
from heldout.process import PROCESS
from heldout.protocol import PREFIXES

if sys.platform != "win32":
    import fcntl

_SCALARS = ("task_id", "attempt", "step", "group", "duration_ms")


def event_line(event: Mapping[str, Any]) -> str:
    # Kind and phase come first, so that a line that was torn still shows whether it bore on the verdict.
    ordered = {"kind": None, "phase": None, "source": PROCESS.source, **event}
    fields = {name: value for name, value in ordered.items() if value is not None}
    fields.update({name: scalar(fields[name]) for name in _SCALARS if name in fields})
    if "reward" in fields:
        fields["reward"] = number(fields["reward"])
    return to_json(fields) + "\n"


def emit(event: Mapping[str, Any]) -> None:
    """Report one event. It gets this process's `source` unless it names one; None leaves a field out."""
    line = event_line(event)
    with PROCESS.lock:
        if not _appended(line):
            sys.stdout.write(PREFIXES[0].decode() + line)
            sys.stdout.flush()


def metrics(values: Mapping[str, Any], step: int | None = None, phase: str | None = None) -> None:
    """Report numbers by name. A value of None is unknown, and is left out."""
    known = {name: number(value) for name, value in values.items() if value is not None}
    if known:
        emit({"kind": "metric", "values": known, "step": step, "phase": phase})


def fail(sentence: str) -> None:
    """Say why the run is failing. It becomes the run's `reason` once the program exits with a status other than 0."""
    print(sentence, file=sys.stderr, flush=True)
    if path := os.environ.get("HELDOUT_FAILURE"):
        # The log already has the sentence, and a full disk must not hide the first failure behind a second.
        with contextlib.suppress(OSError):
            Path(path).write_text(sentence, encoding="utf-8", errors="replace")


def _appended(line: str) -> bool:
    """False when there is no events file within reach, as on another node whose output the launcher forwards."""
    path = os.environ.get("HELDOUT_EVENTS")
    if not path:
        return False
    try:
        with Path(path).open("ab") as file:
            # Appending is atomic on a local disk. NFS needs the lock, and some cluster file systems offer none.
            if sys.platform != "win32":
                with contextlib.suppress(OSError):
                    fcntl.lockf(file, fcntl.LOCK_EX)
            file.write(line.encode())
    except OSError:
        return False
    return True
