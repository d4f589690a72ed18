"""The supervisor's end of the pipe to the keeper. It loads without Django, so that the keeper starts first."""

import math
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from runs.protocol.spec import KILL_MARGIN_SECONDS, RunSpec
from runs.runtimes import processes
from runs.runtimes.folder import START_SECONDS, Orders, RunFolder, WakeupPipe
from runs.runtimes.registry import end_orphaned_job

TICK_SECONDS = 0.1
LONGEST_SLEEP_SECONDS = 5


class KeeperLink:
    """Without `start` there is no pipe: the keeper, if it lives, has seen its supervisor die and is ending the job."""

    def __init__(self, folder: RunFolder, *, start: bool) -> None:
        self.assignment = folder.assignment()
        self.started_here = start
        self._folder = folder
        self._orders = Orders(deadline=self.assignment.deadline)
        self._writing = threading.Lock()
        self._wakeup = WakeupPipe()
        self._keeper = self._start() if start else None
        os.close(self._wakeup.write_fd)
        # Loading Django is billed, and can take much of a small limit. This early, the run cannot have been given up.
        if start and not _needs_staging(self.assignment.spec) and self.assignment.elapsed() < START_SECONDS / 2:
            self.order(secrets={})

    def order(self, **changes: Any) -> None:
        with self._writing:
            before, self._orders = self._orders, self._orders.model_copy(update=changes)
            if self._orders != before and self._keeper and self._keeper.stdin:
                with suppress(BrokenPipeError):
                    self._keeper.stdin.write(self._orders.model_dump_json().encode() + b"\n")
                    self._keeper.stdin.flush()

    def wait_for_output(self, seconds: float) -> None:
        """Without a keeper to say that there is some, it does not wait."""
        self._wakeup.wait(seconds)

    def wait(self) -> None:
        """Returns when the last process is gone and the folder holds an ending."""
        if self._keeper:
            self._wait_for(self._keeper)
        else:
            while self._folder.has_keeper():
                time.sleep(TICK_SECONDS)
        end_orphaned_job(self._folder, own=self.started_here)
        processes.reap()

    def _wait_for(self, keeper: subprocess.Popen[bytes]) -> None:
        """On a thread, because `wait` with a timeout would wake twenty times a second."""
        waiting = threading.Thread(target=keeper.wait, daemon=True)
        waiting.start()
        while waiting.is_alive():
            if self._is_overdue():
                keeper.kill()
            waiting.join(min(max(self._seconds_until_overdue(), TICK_SECONDS), LONGEST_SLEEP_SECONDS))

    def _seconds_until_overdue(self) -> float:
        deadline = self._orders.deadline
        return deadline.seconds + KILL_MARGIN_SECONDS / 2 - self.assignment.elapsed() if deadline else math.inf

    def _is_overdue(self) -> bool:
        """The keeper should have killed the job by now, so it must be frozen."""
        late = self._seconds_until_overdue() < 0
        return late and not self._folder.killing.exists() and bool(processes.marked(self.assignment.run_id))

    def _start(self) -> subprocess.Popen[bytes]:
        processes.adopt_orphans()
        lock = self._folder.lock_as_keeper()
        assert lock is not None, "a run is started once"
        wakeup_fd = self._wakeup.write_fd
        command = [sys.executable, "-P", "-m", "runs.runtimes.keeper", str(self._folder.root), str(wakeup_fd)]
        try:
            return subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[lock, wakeup_fd], start_new_session=True)
        finally:
            os.close(lock)


def _needs_staging(spec: RunSpec) -> bool:
    has_files = spec.inputs or spec.resume is not None or (spec.code and spec.code.archive)
    return bool(has_files or spec.secrets or spec.needs_gateway)
