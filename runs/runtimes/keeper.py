"""The job's parent: a small process with no database, which ends the job on time whatever else has failed.

It reads `Orders` from the supervisor on stdin, wakes it when there is output, and leaves an `Ending` in the run's
folder.
"""

import json
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from heldout.capture.log import MEBIBYTE, Log
from heldout.capture.monitor import Monitor
from runs.protocol.spec import KILL_MARGIN_SECONDS
from runs.protocol.vocabulary import LIMIT_REASONS, StopReason
from runs.runtimes import processes
from runs.runtimes.capture import Capture, start_monitor
from runs.runtimes.code import place_client, place_code
from runs.runtimes.files import SHORTEST_PAUSE, ScanTimer, disk_usage, open_inside
from runs.runtimes.folder import Assignment, Ending, JobError, Orders, RunFolder, wake, write_whole
from runs.runtimes.job import LINGER_SECONDS, Job
from runs.runtimes.masking import Masker
from runs.runtimes.registry import clear_job, job_class, kill_job

MAX_REASON_CHARACTERS = 2000
# More than the longest secret, so that cutting the sentence cannot leave half of one unmasked.
MAX_FAILURE_BYTES = 256 * 1024
LAST_OUTPUT_SECONDS = 30
logger = logging.getLogger(__name__)

# A job that is far from its disk quota needs no scan before it could have reached it at this many bytes a second.
FASTEST_WRITING = 8 * 1024 * MEBIBYTE
FAR_PAUSE = 5

TICK_SECONDS = 0.1
WATCH_SECONDS = 0.5
ALIVE_SECONDS = 1
SUPERVISOR_DIED = "Its supervisor died, so the job was ended."
DECLARED_LOST = "Its worker was out of touch for longer than the lease, so the job was killed."
NEVER_STARTED = "The run was stopped before its command had started."
NO_TIME_TO_START = (
    "The command was never started: once the run was prepared, its limit left no more than the grace period. "
    "Raise the limit, or shorten the grace period."
)
STOP_NOTES = {
    StopReason.USER: "Stopping on request.",
    StopReason.SPENDING_LIMIT: "Stopping: the spending limit is nearly reached.",
    StopReason.TIME_LIMIT: "Stopping: the time limit is nearly reached.",
    StopReason.SHUTDOWN: "Stopping: the worker is shutting down.",
    StopReason.PREEMPTED: "Stopping: the scheduler is taking its nodes back.",
}


class _Execution:
    """One job from its preparation to its exit, on a thread, so that nothing slow can delay a deadline."""

    def __init__(
        self,
        assignment: Assignment,
        folder: RunFolder,
        log: Log,
        secrets: dict[str, str],
        on_output: Callable[[], None],
        on_exit: Callable[[], None],
    ) -> None:
        self.job = job_class(assignment.spec.runtime)(assignment, folder, secrets)
        self.masker = Masker(secrets.values())
        self.capture = Capture(folder, log, self.masker, on_output)
        self.started = False
        self.exited = threading.Event()
        self.exit_code: int | None = None
        self._error: str | None = None
        self._folder = folder
        self._log = log
        self._on_exit = on_exit
        self._monitor = Monitor()
        self._cancelled = False
        self._starting = threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def cancel(self) -> None:
        """Once this returns, the job has either started or never will."""
        with self._starting:
            self._cancelled = True

    def close(self) -> None:
        """Call when the last process is gone."""
        if self.started:
            self.exited.wait(LAST_OUTPUT_SECONDS)
        self.capture.close()
        for sentence in self._monitor.close():
            self._log.note(self.masker.sentence(sentence))

    def failure(self) -> str | None:
        """Why a job that ended by itself has failed, if it has."""
        if self._error is None and self.exit_code == 0:
            return None
        sentence = self._error or self._reported_failure() or _exit_sentence(self.exit_code or 0)
        return self.masker.sentence(sentence).strip()[:MAX_REASON_CHARACTERS]

    def _run(self) -> None:
        try:
            self._prepare()
            with self._starting:
                if self._cancelled:
                    return
                self.job.start(self.capture.stdout, self.capture.stderr)
                self.started = True
            self.exit_code = self.job.wait()
        except JobError as error:
            self._error = str(error)
        except Exception as error:
            logger.exception("Run %s could not be executed.", self.job.assignment.run_id)
            self._error = f"The worker could not execute the job: {error}."
        finally:
            self.exited.set()
            self._on_exit()

    def _prepare(self) -> None:
        assignment, folder = self.job.assignment, self._folder
        folder.job_file.write_text(json.dumps(assignment.spec.job))
        place_client(folder)
        code = place_code(assignment, folder, self.job.secrets)
        found = {"code": code, **self.job.prepare(self._log)}
        write_whole(folder.provenance, json.dumps(_provenance(assignment) | found))
        start_monitor(self._monitor, assignment, folder, self.masker)

    def _reported_failure(self) -> str:
        file = open_inside(self._folder.report, self._folder.failure_file.name)
        if file is not None:
            with file, suppress(OSError):
                return file.read(MAX_FAILURE_BYTES).decode(errors="replace").strip()
        return ""


def _exit_sentence(code: int) -> str:
    name = next((f" ({number.name})" for number in signal.Signals if code == 128 + number), "")
    return f"The command exited with code {code}{name}."


def _provenance(assignment: Assignment) -> dict[str, Any]:
    described = {"name": True, "origin": True, "files": {"__all__": {"path", "sha256", "size"}}}
    return {
        "worker": assignment.worker,
        "runtime": assignment.spec.runtime,
        "gpus": assignment.gpu_ids,
        "inputs": [item.model_dump(include=described) for item in assignment.spec.inputs],  # type: ignore[arg-type]
    }


def _disk_left(job: Job) -> int:
    return job.assignment.disk_mb * MEBIBYTE - sum(map(disk_usage, job.folder.writable)) - job.hidden_disk_usage()


def _breach(job: Job, room: int) -> str | None:
    if job.is_over_memory():
        limit = f"its memory limit of {job.spec.memory_mb} MiB" if job.spec.memory_mb else "the host's free memory"
        return f"The job used more than {limit}."
    if room < 0:
        return f"The job wrote more than its disk quota of {job.assignment.disk_mb} MiB."
    return None


class _QuotaWatcher:
    """Watches a job's disk and memory use, on a thread."""

    def __init__(self, job: Job) -> None:
        self.breach: str | None = None
        self._job = job
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        pause = SHORTEST_PAUSE
        while self.breach is None:
            time.sleep(pause)
            scan = ScanTimer()
            self.breach = _breach(self._job, room := _disk_left(self._job))
            safe = 0 if self._job.spec.memory_mb else min(room / FASTEST_WRITING, FAR_PAUSE)
            pause = max(scan.pause(), safe)


class Keeper:
    def __init__(self, folder: RunFolder, wakeup_fd: int | None = None) -> None:
        self._folder = folder
        self._wakeup_fd = wakeup_fd
        self._assignment = folder.assignment()
        self._log = Log(folder.log, self._assignment.log_limit_mb)
        self._orders = Orders(deadline=self._assignment.deadline)
        self._orphaned = False
        self._signalled = False
        self._execution: _Execution | None = None
        self._quotas: _QuotaWatcher | None = None
        self._killing = threading.Event()
        # Set by new orders and by the job's exit.
        self._changed = threading.Event()

    def run(self) -> None:
        processes.adopt_orphans()
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        for task in (self._listen, self._heartbeat):
            threading.Thread(target=task, daemon=True).start()
        ending = self._watch()
        if execution := self._execution:
            execution.cancel()
            if execution.started and not ending.failure:
                self._stop_gracefully(execution, ending)
        ending.seconds = self._kill()
        self._close(ending)

    def _listen(self) -> None:
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                self._orders = Orders.model_validate_json(line)
                self._changed.set()
        self._orphaned = True
        self._changed.set()

    def _wake_supervisor(self) -> None:
        if self._wakeup_fd is not None:
            wake(self._wakeup_fd)

    def _heartbeat(self) -> None:
        """On a thread, because a disk that is busy with a checkpoint must not delay a deadline."""
        while not self._killing.wait(ALIVE_SECONDS) and self._seconds_left() > -KILL_MARGIN_SECONDS:
            self._folder.mark_alive(self._assignment.elapsed())

    def _watch(self) -> Ending:
        while (ending := self._reason_to_end()) is None:
            if self._execution is None and self._orders.secrets is not None:
                self._execution = _Execution(
                    self._assignment,
                    self._folder,
                    self._log,
                    self._orders.secrets,
                    self._wake_supervisor,
                    self._changed.set,
                )
            if self._execution and self._execution.started and self._quotas is None:
                self._quotas = _QuotaWatcher(self._execution.job)
            self._sleep(self._seconds_left() - self._assignment.spec.grace_seconds)
        return ending

    def _sleep(self, seconds: float) -> None:
        """Wakes seldom while the job runs, but at once for new orders or an exit, and on time."""
        execution = self._execution
        is_running = execution and execution.started and not execution.exited.is_set()
        self._changed.wait(min(seconds, WATCH_SECONDS if is_running else TICK_SECONDS))
        self._changed.clear()

    def _reason_to_end(self) -> Ending | None:
        orders, execution = self._orders, self._execution
        if execution and execution.exited.is_set():
            return Ending()
        if orders.lost or self._orphaned:
            return Ending(lost=DECLARED_LOST if orders.lost else SUPERVISOR_DIED)
        if failure := orders.failure or self._breach():
            return Ending(failure=failure)
        if orders.stop or self._signalled or self._folder.is_shutting_down():
            unasked = StopReason.SHUTDOWN if self._assignment.node is None else StopReason.PREEMPTED
            return Ending(stopped=orders.stop or unasked)
        if orders.deadline and self._seconds_left() <= self._assignment.spec.grace_seconds:
            return Ending(stopped=orders.deadline.reason)
        return None

    def _breach(self) -> str | None:
        if self._execution and self._execution.capture.failed:
            return "The worker could not record the job's output."
        return self._quotas.breach if self._quotas else None

    def _stop_gracefully(self, execution: _Execution, ending: Ending) -> None:
        """SIGTERM, and the grace period. What a finished command leaves running gets the same."""
        if execution.exited.is_set():
            self._wait(execution, LINGER_SECONDS, terminate=False)
        elif ending.stopped:
            # A note waits for room on a full disk, and a deadline must not.
            threading.Thread(target=self._announce, args=[ending.stopped], daemon=True).start()
        self._wait(execution, self._assignment.spec.grace_seconds, terminate=True)

    def _announce(self, reason: StopReason) -> None:
        self._log.note(" ".join(filter(None, (STOP_NOTES[reason], self._orders.why))))
        with suppress(OSError):
            self._folder.stopping.write_text(reason)
        self._wake_supervisor()

    def _wait(self, execution: _Execution, seconds: float, *, terminate: bool) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end and not self._must_kill() and not _is_gone(execution):
            if terminate:
                execution.job.terminate()
            self._sleep(min(end - time.monotonic(), self._seconds_left()))

    def _must_kill(self) -> bool:
        return self._seconds_left() <= 0 or self._orders.lost or bool(self._breach()) or self._folder.is_hurried()

    def _seconds_left(self) -> float:
        deadline = self._orders.deadline
        return deadline.seconds - self._assignment.elapsed() if deadline else math.inf

    def _kill(self) -> float:
        """Returns the seconds to bill."""
        self._killing.set()
        with suppress(OSError):
            self._folder.killing.touch()
        seconds = self._assignment.elapsed()
        found = kill_job(self._assignment, own=True)
        if self._execution and self._execution.started:
            return self._assignment.elapsed() if found else seconds
        # No job existed, so a host that was slow to notice the deadline is not the team's to pay for.
        return min(seconds, self._orders.deadline.seconds) if self._orders.deadline else seconds

    def _close(self, ending: Ending) -> None:
        self._folder.reserve.unlink(missing_ok=True)
        if execution := self._execution:
            execution.close()
            ending.exit_code = execution.exit_code
            if ending.succeeded:
                breach = _breach(execution.job, _disk_left(execution.job)) if execution.started else None
                ending.failure = breach or execution.failure()
        processes.reap()
        self._log.close()
        if ending.stopped and not (self._execution and self._execution.started):
            self._log.note(NO_TIME_TO_START if ending.stopped in LIMIT_REASONS else NEVER_STARTED)
        if sentence := ending.lost or ending.failure:
            self._log.note(sentence)
        self._folder.end(ending)
        clear_job(self._assignment)


def _is_gone(execution: _Execution) -> bool:
    return execution.exited.is_set() and not processes.descendants()


if __name__ == "__main__":
    Keeper(RunFolder(Path(sys.argv[1])), *map(int, sys.argv[2:])).run()
    # A normal exit would wait for the thread that is reading stdin.
    os._exit(0)
