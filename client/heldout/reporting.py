"""The job's side of the event protocol: attempts, metrics and failures. docs/events.md is the reference."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import numbers
import os
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from heldout.media import is_pillow_image, media_events, without_media
from heldout.protocol import PREFIXES

if sys.platform != "win32":
    import fcntl

_SCALARS = ("task_id", "attempt", "step", "group", "duration_ms")

PHASES = ("baseline", "training", "validation", "evaluation")
NO_RESULT = "The attempt ended without a result."


class _ProcessState:
    """A forked child starts afresh, so that it never repeats its parent's source or attempt numbers."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID")
        place = socket.gethostname()[:64] + (f"-rank{rank[:12]}" if rank else "")
        # Containers repeat host names and process ids, and scripts seed `random`, so the last part is the system's.
        self.source = f"{place}-{os.getpid()}-{os.urandom(4).hex()}"
        # Reentrant, because a SIGTERM handler may report while the code that it interrupted holds the lock.
        self.lock = threading.RLock()
        self._attempts: Counter[tuple[object, ...]] = Counter()
        # The hashes of the images and audio that it has reported, each with the events file that took it.
        self.media: set[tuple[str | None, str]] = set()

    def next_attempt(self, identity: tuple[object, ...]) -> int:
        with self.lock:
            self._attempts[identity] += 1
            return self._attempts[identity]


PROCESS = _ProcessState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROCESS.reset)


def event_line(event: Mapping[str, Any]) -> str:
    # Kind and phase come first, so that a line that was torn still shows whether it bore on the verdict.
    ordered = {"kind": None, "phase": None, "source": PROCESS.source, **event}
    fields = {name: value for name, value in ordered.items() if value is not None}
    fields.update({name: _scalar(fields[name]) for name in _SCALARS if name in fields})
    if "reward" in fields:
        fields["reward"] = number(fields["reward"])
    return to_json(fields) + "\n"


def emit(event: Mapping[str, Any]) -> None:
    """Report one event. It gets this process's `source` unless it names one; None leaves a field out."""
    event, files = without_media(event)
    for sha256 in files:
        emit_media(sha256, files.__getitem__)
    _write(event_line(event))


def emit_media(sha256: str, read: Callable[[str], bytes]) -> None:
    """Once for each file."""
    if (key := (os.environ.get("HELDOUT_EVENTS"), sha256)) not in PROCESS.media:
        for chunk in media_events(read(sha256)):
            _write(event_line(chunk))
        PROCESS.media.add(key)


def _write(line: str) -> None:
    with PROCESS.lock:
        if not _appended(line):
            sys.stdout.write(PREFIXES[0].decode() + line)
            sys.stdout.flush()


def metrics(values: Mapping[str, Any], step: int | None = None, phase: str | None = None) -> None:
    """Report numbers by name. A value of None is unknown, and is left out."""
    known = {name: number(value) for name, value in values.items() if value is not None}
    if known:
        emit({"kind": "metric", "values": known, "step": step, "phase": phase, "wall_time": time.time()})


def fail(sentence: str) -> None:
    """Say why the run is failing. It becomes the run's `reason` once the program exits with a status other than 0."""
    print(sentence, file=sys.stderr, flush=True)
    if path := os.environ.get("HELDOUT_FAILURE"):
        # The log already has the sentence, and a full disk must not hide the first failure behind a second.
        with suppress(OSError):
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
                with suppress(OSError):
                    fcntl.lockf(file, fcntl.LOCK_EX)
            file.write(line.encode())
    except OSError:
        return False
    return True


def task_id(content: Any) -> str:
    """An id made from the task's content, so that it is the same in every phase, process and run."""
    return hashlib.sha256(to_json(content, sort_keys=True).encode()).hexdigest()[:32]


class Attempt:
    """Use `attempt()`, unless the work does not fit in a `with` block: then call `result` and `complete`."""

    def __init__(
        self,
        phase: str,
        task_id: str | int,
        *,
        step: int | None = None,
        harness: str | None = None,
        group: str | int | None = None,
        environment: str | None = None,
        **fields: Any,
    ) -> None:
        if phase not in PHASES:
            raise ValueError(f"phase must be one of {', '.join(PHASES)}; got {phase!r}.")
        self.phase, self.task_id, self.step = phase, task_id, step
        identity = {"phase": phase, "task_id": task_id, "step": step, "harness": harness, "group": group}
        identity["environment"] = environment
        # The console reads 7 and "7" as one name.
        self.number = PROCESS.next_attempt(tuple(str(_scalar(part)) for part in identity.values()))
        self._identity = {**identity, "attempt": self.number, "source": PROCESS.source}
        self._fields = fields
        self._result: dict[str, Any] = {"outcome": "error", "message": NO_RESULT}
        self._started: float | None = None

    def start(self) -> None:
        self._started = time.monotonic()
        emit({"kind": "task_started", **self._identity})

    def result(self, *, passed: bool | None = None, reward: float | None = None, **fields: Any) -> None:
        """`passed` gives the outcome passed or failed; a reward alone gives scored. `fields` go into the event."""
        if passed is None and reward is None:
            raise ValueError("A result needs passed=True or False, a reward, or both.")
        verdict = _scalar(passed)
        if verdict not in (None, True, False):
            raise ValueError(f"passed must be True or False; got {passed!r}. Give a score as reward.")
        outcome = "scored" if verdict is None else "passed" if verdict else "failed"
        self._fields.update(fields)
        self._result = {"outcome": outcome, "reward": reward}

    def error(self, message: str) -> None:
        """The infrastructure failed, so this attempt is missing data. It is not the model's failure."""
        self._result = {"outcome": "error", "reward": None, "message": message}

    def complete(self) -> None:
        duration = None if self._started is None else round((time.monotonic() - self._started) * 1000, 3)
        emit({"kind": "task_completed", "duration_ms": duration, **self._fields, **self._result, **self._identity})

    def repeat_as(self, phase: str) -> None:
        """Report the same result in another phase too."""
        emit({"kind": "task_completed", **self._fields, **self._result, **self._identity, "phase": phase})


@contextmanager
def attempt(phase: str, task_id: str | int, **fields: Any) -> Iterator[Attempt]:
    """Report the block as one attempt. An exception makes it an `error`, and is raised again."""
    current = Attempt(phase, task_id, **fields)
    current.start()
    try:
        yield current
    except BaseException as error:
        current.error(f"{type(error).__name__}: {error}")
        raise
    finally:
        current.complete()


def _plain(value: Any) -> Any:
    """A NumPy or torch value as Python numbers and lists. Anything else is returned as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _scalar(value: Any) -> Any:
    """An array of one element stands for that element."""
    value = _plain(value)
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value


def number(value: Any) -> Any:
    """A NumPy or torch number as a Python one. True and False count as 1 and 0."""
    value = _scalar(value)
    return int(value) if isinstance(value, bool) else value


def to_json(value: Any, *, sort_keys: bool = False) -> str:
    """Also for NumPy and torch values, paths and dataclasses. It is one line of ASCII, which suits any locale."""
    return json.dumps(_simplified(value), separators=(",", ":"), sort_keys=sort_keys)


def _simplified(value: Any) -> Any:
    value = _plain(value)
    if value is None or isinstance(value, (str, int, float)):
        return value
    if is_pillow_image(value):
        # Its own text has its address in memory, which would give the same task a new id each time.
        return f"[image {hashlib.sha256(repr(value.size).encode() + value.convert('RGBA').tobytes()).hexdigest()[:32]}]"
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(_plain(key)): _simplified(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_simplified(item) for item in value]
    if isinstance(value, (numbers.Real, Decimal)):
        return float(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
