"""Runs the user's command to its end, records what it prints, and leaves no process of it behind.

A job's processes are its process group and, on Linux, any that left the group but still have its `MARK` variable.
"""

from __future__ import annotations

import json
import os
import re
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from heldout.api import Json
from heldout.capture.lines import StreamSplitter
from heldout.capture.log import Log
from heldout.files import processes_with
from heldout.here.folder import SpoolFolder
from heldout.here.monitoring import monitoring

MARK = "HELDOUT_JOB"

CHUNK_BYTES = 1024 * 1024
LOG_LIMIT_MIB = 256

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Schedulers send these as a warning, so that the job can save a checkpoint.
PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
POLL_SECONDS = 0.1
# For a filter such as `tee`, which ends a moment after the command that feeds it.
LINGER_SECONDS = 2
KILL_SECONDS = 5


class Job:
    def __init__(self, folder: SpoolFolder, grace_seconds: int, stop_requested: Callable[[], bool]) -> None:
        # As a shell gives it: 128 plus the signal's number for a process that was killed.
        self.exit_code = 0
        self._recorder = _Recorder(folder)
        self._folder = folder
        self._grace_seconds = grace_seconds
        self._stop_requested = stop_requested
        self._signals: list[int] = []
        self._ended_by: int | None = None
        self._stopped = False
        self._kill_at: float | None = None
        self._cause: str | None = None

    def run(self, command: list[str], variables: dict[str, str], stdout: int) -> None:
        environment = _environment(self._folder) | variables
        with _catching_signals(self._signals.append), monitoring(self._folder, environment, MARK, self._recorder.log):
            try:
                process = subprocess.Popen(
                    command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
                )
            except OSError as error:
                self.exit_code = 127 if isinstance(error, FileNotFoundError) else 126
                self._cause = f"The command {command[0]} could not be started: {error.strerror}."
                return
            assert process.stdout and process.stderr
            self._recorder.record(process.stdout, stdout)
            self._recorder.record(process.stderr, 2)
            self._supervise(process)
            self._end_leftovers(process.pid)
        self._recorder.close()

    def ending(self) -> Json:
        """The body for `finish/`."""
        if self._stopped or self._ended_by == signal.SIGINT:
            return {"status": "stopped", "exit_code": self.exit_code}
        if self._ended_by:
            # A scheduler sends the same signal to cancel a job and to requeue it.
            status = "interrupted" if self._folder.placement.key else "failed"
            return {
                "status": status,
                "exit_code": self.exit_code,
                "reason": f"The job was sent {_signal_name(self._ended_by)}.",
            }
        if reason := (self._failure() if self.exit_code else self._recorder.fault):
            return {"status": "failed", "exit_code": self.exit_code, "reason": reason}
        return {"status": "succeeded", "exit_code": 0}

    def _failure(self) -> str:
        with suppress(OSError), self._folder.failure_file.open(encoding="utf-8", errors="replace") as file:
            self._cause = file.read(4096).strip() or self._cause
        return self._cause or f"The command exited with status {self.exit_code}."

    def _supervise(self, process: subprocess.Popen[bytes]) -> None:
        while process.poll() is None:
            self._handle_signals(process.pid)
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
        self.exit_code = process.returncode if process.returncode >= 0 else 128 - process.returncode
        if process.returncode < 0:
            self._cause = f"The command was killed by {_signal_name(-process.returncode)}."

    def _handle_signals(self, group: int) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number in PASSED_SIGNALS:
                # Only to the command itself: by default they would end its helpers.
                with suppress(OSError):
                    os.kill(group, number)
            elif number == signal.SIGINT == self._ended_by:
                self._kill_at = time.monotonic()
            else:
                self._ended_by = self._ended_by or number
                self._ask_to_end(group, number)
        if self._kill_at is None and self._stop_requested():
            self._stopped = True
            self._ask_to_end(group, signal.SIGTERM)
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            _signal_job(group, self._folder.job["name"], signal.SIGKILL)

    def _ask_to_end(self, group: int, number: int) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + self._grace_seconds
            _signal_job(group, self._folder.job["name"], number)

    def _end_leftovers(self, group: int) -> None:
        self._recorder.wait(LINGER_SECONDS)
        self._handle_signals(group)
        self._ask_to_end(group, signal.SIGTERM)
        while _any_left(group, self._folder.job["name"]) and time.monotonic() < (self._kill_at or 0) + KILL_SECONDS:
            self._handle_signals(group)
            time.sleep(POLL_SECONDS)
        _signal_job(group, self._folder.job["name"], signal.SIGKILL)


class _Recorder:
    """Passes what a job prints on to the terminal, and writes its log and events to the spool."""

    def __init__(self, folder: SpoolFolder) -> None:
        place = folder.placement
        self.log = Log(folder.log, LOG_LIMIT_MIB)
        # Why something was not recorded.
        self.fault: str | None = None
        self._events = folder.printed
        self._label = f"[rank {place.rank}] ".encode() if place.ranks > 1 else b""
        self._mid_line = False
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._closing = False

    def record(self, pipe: IO[bytes], echo: int) -> None:
        thread = threading.Thread(target=self._read, args=(pipe, echo), daemon=True)
        thread.start()
        self._threads.append(thread)

    def wait(self, seconds: float) -> None:
        """Until every process has closed the pipes, at most."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        """Read what the pipes still hold, even if a process that could not be ended keeps them open."""
        self._closing = True
        for thread in self._threads:
            thread.join()
        if self._label and self._mid_line:
            self._store(b"\n", [])
        self.log.close()

    def _read(self, pipe: IO[bytes], echo: int) -> None:
        text, events = bytearray(), list[bytes]()
        splitter = StreamSplitter(text.extend, events.append)
        last = False
        with pipe:
            while not last:
                closing = self._closing
                ready = select.select([pipe], [], [], 0 if closing else 0.2)[0]
                chunk = os.read(pipe.fileno(), CHUNK_BYTES) if ready else None
                splitter.feed(chunk or b"")
                if last := closing or chunk == b"":
                    splitter.close()
                self._store(bytes(text), events)
                _echo(echo, bytes(text))
                text.clear()
                events.clear()

    def _store(self, text: bytes, events: list[bytes]) -> None:
        with self._lock:
            try:
                if events:
                    self._events.append_lines([_dated(event) for event in events])
                self.log.write(self._labelled(text))
            except OSError as error:
                # The job's hours are worth more than its record, so it goes on.
                self.fault = f"Part of the job's output could not be written to its spool: {error.strerror}."

    def _labelled(self, text: bytes) -> bytes:
        if not (self._label and text):
            return text
        labelled = self._label * (not self._mid_line) + re.sub(rb"\n(?!\Z)", b"\n" + self._label, text)
        self._mid_line = not text.endswith(b"\n")
        return labelled


def _dated(event: bytes) -> bytes:
    """The console would date a metric by its arrival, which for a spooled job can be days later."""
    if b'"metric"' in event and b'"wall_time"' not in event:
        with suppress(ValueError, RecursionError, AttributeError):
            if json.loads(event).get("kind") == "metric":
                return event.rstrip()[:-1] + b', "wall_time": %.3f}' % time.time()
    return event


def _echo(descriptor: int, text: bytes) -> None:
    # A closed terminal or pipe costs the echo, and nothing else.
    with suppress(OSError):
        while text:
            text = text[os.write(descriptor, text) :]


def _environment(folder: SpoolFolder) -> dict[str, str]:
    # A link, because the folder that holds the client may hold other packages, which would shadow the job's own.
    library = folder.path / "client"
    library.mkdir()
    with suppress(OSError):
        (library / "heldout").symlink_to(Path(__file__).resolve().parents[1])
    return {
        "PYTHONUNBUFFERED": "1",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(library)))),
        "HELDOUT_EVENTS": str(folder.events_file),
        "HELDOUT_FAILURE": str(folder.failure_file),
        MARK: folder.job["name"],
    }


@contextmanager
def _catching_signals(note: Callable[[int], None]) -> Iterator[None]:
    # A signal that was ignored, as under nohup, stays so.
    numbers = [each for each in (*ENDING_SIGNALS, *PASSED_SIGNALS) if signal.getsignal(each) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, lambda caught, frame: note(caught)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_IGN if number in PASSED_SIGNALS else handler)


def marked(job_name: str) -> list[int]:
    return processes_with(MARK, job_name)


def _signal_job(group: int, job_name: str, number: int) -> None:
    """Each process gets the signal once, since a second one often means "stop at once"."""
    with suppress(OSError):
        os.killpg(group, number)
    for pid in marked(job_name):
        with suppress(OSError):
            if os.getpgid(pid) != group:
                os.kill(pid, number)


def _any_left(group: int, job_name: str) -> bool:
    # Where there is no /proc, the group is all that can be seen. Where there is, the group would count the dead too.
    if Path("/proc/self/environ").exists():
        return bool(marked(job_name))
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
