"""Starts services, restarts those that die, and stops them in the opposite order."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil

from console.services.folder import DataFolder, ServiceError
from console.services.postgres import Postgres
from console.services.service import Service, kill_group

RECORD = "processes.json"
# A process's time of creation is worked out from the clock, which may have been adjusted since.
CLOCK_SLACK_SECONDS = 5.0

READY_SECONDS = 300.0  # Postgres may have a crash to recover from.
STEADY_SECONDS = 10.0
LONGEST_PAUSE = 10.0

# Tools such as `timeout` signal a process and then its group, which is one request, not two.
REPEAT_SECONDS = 1.0


@dataclass
class Child:
    service: Service
    process: subprocess.Popen[bytes]
    started: float = field(default_factory=time.monotonic)
    pause: float = 0.0
    restart_at: float | None = None


class ServiceManager:
    """Only the holder of the folder's lock may use one."""

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder
        self.children: dict[str, Child] = {}

    def __enter__(self) -> "ServiceManager":
        return self

    def __exit__(self, *_: object) -> None:
        for name in reversed(list(self.children)):
            self._stop(self.children.pop(name))
        (self.folder.path / RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.folder.scratch, ignore_errors=True)

    def start(self, service: Service, pause: float = 0.0) -> None:
        # Interrupted, this would leave a process that nothing knows of: the service's, or one of `initdb`'s.
        with _interrupts_postponed():
            self.children[service.name] = Child(service, service.start(), pause=pause)
            self._record()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + READY_SECONDS
        for child in self.children.values():
            while not child.service.is_ready():
                if child.process.poll() is not None:
                    raise child.service.failure("could not start")
                if time.monotonic() > deadline:
                    raise child.service.failure(f"was not ready after {READY_SECONDS:.0f} seconds")
                time.sleep(0.05)

    def revive(self, only: str | None = None) -> None:
        """Restarts the services that have died, after a pause. Call it often."""
        for child in list(self.children.values()):
            if only not in (None, child.service.name) or child.process.poll() is None:
                continue
            if child.restart_at is None:
                self._plan_restart(child)
            elif time.monotonic() >= child.restart_at:
                self._restart(child)

    def _plan_restart(self, child: Child) -> None:
        # Its own helpers go with it. Jobs do not: each supervisor has a session of its own.
        kill_group(child.process.pid)
        was_steady = time.monotonic() - child.started > STEADY_SECONDS
        child.pause = 0.0 if was_steady else min(LONGEST_PAUSE, child.pause * 2 or 0.25)
        child.restart_at = time.monotonic() + child.pause
        log = self.folder.log(child.service.name)
        say(f"{child.service.title} ended with status {child.process.returncode} and is being restarted; see {log}.")

    def _restart(self, child: Child) -> None:
        try:
            self.start(child.service, child.pause)
        except (ServiceError, OSError) as error:
            child.restart_at = time.monotonic() + LONGEST_PAUSE
            say(f"{child.service.title} could not be restarted, and will be tried again: {error}")

    def _stop(self, child: Child) -> None:
        if child.restart_at is not None:
            return
        child.process.send_signal(child.service.stop_signal)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(child.service.stop_seconds)
        kill_group(child.process.pid)
        child.process.wait()

    def _record(self) -> None:
        running = {name: child.process for name, child in self.children.items() if child.process.returncode is None}
        record = {name: process_record(process.pid) for name, process in running.items()}
        self.folder.write(RECORD, json.dumps(record))


class Interrupts:
    """The first Ctrl-C, SIGTERM or hang-up raises KeyboardInterrupt. A later one only sets `repeated`."""

    def __init__(self) -> None:
        self.first_at: float | None = None
        self.repeated = False
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            signal.signal(signal.SIGHUP, self._handle)

    def hold(self) -> None:
        """From here on nothing is raised, so that shutting down runs to its end."""
        self.first_at = self.first_at or time.monotonic()

    def _handle(self, *_: object) -> None:
        if self.first_at is None:
            self.hold()
            raise KeyboardInterrupt
        self.repeated |= time.monotonic() - self.first_at > REPEAT_SECONDS


@contextlib.contextmanager
def _interrupts_postponed() -> Iterator[None]:
    """By handlers, since a child would inherit a signal mask."""
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if callable(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def process_record(pid: int) -> dict[str, Any]:
    return {"pid": pid, "created": psutil.Process(pid).create_time()}


def recorded_process(record: dict[str, Any]) -> psutil.Process:
    """Raises `psutil.NoSuchProcess` also if its id has been given to another process."""
    process = psutil.Process(record["pid"])
    if abs(process.create_time() - record["created"]) >= CLOCK_SLACK_SECONDS:
        raise psutil.NoSuchProcess(record["pid"])
    return process


def end_leftovers(folder: DataFolder) -> None:
    """Ends the services of a `heldout up` that was killed. Its jobs go on, and report to the new services."""
    for name, record in reversed(json.loads(folder.read(RECORD) or "{}").items()):
        with contextlib.suppress(psutil.Error):
            _end(name, recorded_process(record))


def _end(name: str, process: psutil.Process) -> None:
    helpers = process.children() if name == "web" else []
    if name == Postgres.name:
        process.send_signal(Postgres.stop_signal)
        _wait_for_exit(process)
    # The others hold no data, and a worker that was asked politely would stop its jobs.
    kill_group(process.pid)
    for each in (process, *helpers):
        _wait_for_exit(each)


def _wait_for_exit(process: psutil.Process) -> None:
    # Not `process.wait()`: in a container nothing may ever collect an orphan's status.
    deadline = time.monotonic() + Postgres.stop_seconds
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.05)


def say(message: str) -> None:
    # A terminal that has gone must not interrupt the care of the services.
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)
