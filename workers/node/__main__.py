"""What a scheduler starts on each node. It holds a token for its own run, and knows of no database, broker or key.

It exits with 0 whatever became of the job. Any other code says that this process broke, and ends the other nodes.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable

from heldout.errors import HeldoutError
from runs.runtimes.clusters.exchange import TICKET_VARIABLE, Briefing, JobFolder, Ticket
from runs.runtimes.clusters.scheduler import JOB_ID_VARIABLE, NEVER_BRIEFED, NODE_RANK_VARIABLE, TOKEN_VARIABLE
from teams.refusals import Conflict
from workers.node.console import HttpConsole
from workers.node.courier import Courier
from workers.node.node import TICK_SECONDS, Node

REPORT_SECONDS = 1
# The allocation is billed meanwhile. What is not delivered by then stays in the folder, and is collected later.
BRIEFING_SECONDS = 300
DELIVERY_SECONDS = 10
# For the scheduler to take the nodes back before the limit.
EXIT_MARGIN_SECONDS = 5
logger = logging.getLogger("heldout")


class Reporter:
    """Keeps a courier at work on node 0. No failure here ever reaches the job."""

    def __init__(self, courier: Courier) -> None:
        self.is_refused = False
        self._courier = courier
        self._problem: str | None = None
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=[work], daemon=True)
            for work in (courier.report, courier.move_files)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def finish(self, patience: float) -> None:
        self._closing.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        end = time.monotonic() + patience
        while self._attempt(self._courier.finish) is False and not self.is_refused and time.monotonic() < end:
            time.sleep(REPORT_SECONDS)

    def _repeat(self, work: Callable[[], bool | None]) -> None:
        pause = 0.0
        while not self._closing.wait(pause):
            pause = REPORT_SECONDS / 2 if self._attempt(work) else REPORT_SECONDS

    def _attempt(self, work: Callable[[], bool | None]) -> bool | None:
        try:
            return work()
        except Exception as error:
            self.is_refused |= isinstance(error, Conflict)
            if str(error) != self._problem:
                logger.warning("%s", error, exc_info=not isinstance(error, HeldoutError | Conflict))
            self._problem = str(error)
            return False


def main() -> None:
    ticket, token = Ticket.model_validate_json(os.environ[TICKET_VARIABLE]), os.environ.pop(TOKEN_VARIABLE)
    job_id, rank = os.environ[JOB_ID_VARIABLE], int(os.environ[NODE_RANK_VARIABLE])
    job, signalled, reporter = JobFolder(ticket, token), threading.Event(), None
    signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    if ticket.console_url and rank == 0:
        courier = Courier(ticket, token, job_id, HttpConsole(ticket.console_url, ticket.run_id, token))
        reporter = Reporter(courier)
        if ticket.collect:
            reporter.finish(ticket.seconds)
            return
    # The courier of a second job for this run would otherwise follow the first one's orders, and stage over its files.
    if ((orders := job.orders()) and orders.briefing.job_id != job_id) or not job.claim(job_id, rank):
        return
    if reporter:
        reporter.start()
    patience = min(BRIEFING_SECONDS, ticket.seconds - EXIT_MARGIN_SECONDS)
    briefing = _wait_for_briefing(job, patience, lambda: signalled.is_set() or bool(reporter and reporter.is_refused))
    if briefing is None:
        job.give_up()
        raise SystemExit(NEVER_BRIEFED)
    if briefing.job_id != job_id:
        return
    # By then the keeper has killed the job, and only a delivery can still be going on.
    seconds_left = briefing.allocated_at + ticket.seconds - EXIT_MARGIN_SECONDS - time.time()
    timer = threading.Timer(seconds_left, os._exit, [0])
    timer.daemon = True
    timer.start()
    Node(job, rank, briefing, signalled).run()
    if reporter:
        while not courier.is_over():
            time.sleep(TICK_SECONDS)
        reporter.finish(DELIVERY_SECONDS)


def _wait_for_briefing(job: JobFolder, seconds: float, is_pointless: Callable[[], bool]) -> Briefing | None:
    end = time.monotonic() + seconds
    while not (orders := job.orders()) and time.monotonic() < end and not is_pointless():
        time.sleep(TICK_SECONDS)
    return orders.briefing if orders else None


if __name__ == "__main__":
    main()
