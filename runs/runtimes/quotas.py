"""Holds a job to its disk and memory limits."""

import threading
import time

from heldout.capture.log import MEBIBYTE
from runs.runtimes.files import disk_usage
from runs.runtimes.job import Job

SHORTEST_PAUSE = 0.5
LONGEST_PAUSE = 30
# Until the longest pause is reached, looking at a job's files takes at most 1% of one core.
PAUSE_PER_SECOND_OF_WORK = 100
# Work that Docker or a network disk does for us shows only as waiting.
PAUSE_PER_SECOND_OF_WAITING = 10
# A job that is far from its disk quota needs no look before it could have reached it at this many bytes a second.
FASTEST_WRITING = 8 * 1024 * MEBIBYTE
FAR_PAUSE = 5


class Look:
    """Times one look at a job's files, to say how long to pause before the next."""

    def __init__(self) -> None:
        self._worked, self._waited = time.thread_time(), time.monotonic()

    def pause(self) -> float:
        for_work = PAUSE_PER_SECOND_OF_WORK * (time.thread_time() - self._worked)
        for_waiting = PAUSE_PER_SECOND_OF_WAITING * (time.monotonic() - self._waited)
        return min(max(SHORTEST_PAUSE, for_work, for_waiting), LONGEST_PAUSE)


def breach_of(job: Job) -> str | None:
    return _breach(job, _room(job))


def _room(job: Job) -> int:
    return job.assignment.disk_mb * MEBIBYTE - sum(map(disk_usage, job.folder.writable)) - job.hidden_disk_usage()


def _breach(job: Job, room: int) -> str | None:
    if job.is_over_memory():
        limit = f"its memory limit of {job.spec.memory_mb} MiB" if job.spec.memory_mb else "the host's free memory"
        return f"The job used more than {limit}."
    if room < 0:
        return f"The job wrote more than its disk quota of {job.assignment.disk_mb} MiB."
    return None


class Quotas:
    def __init__(self, job: Job) -> None:
        self.breach: str | None = None
        self._job = job
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        pause = SHORTEST_PAUSE
        while self.breach is None:
            time.sleep(pause)
            look = Look()
            self.breach = _breach(self._job, room := _room(self._job))
            safe = 0 if self._job.spec.memory_mb else min(room / FASTEST_WRITING, FAR_PAUSE)
            pause = max(look.pause(), safe)
