"""Runs couriers in the worker, for jobs that cannot reach the console or that ended before they had delivered."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from uuid import UUID

from workers.node.courier import Courier
from workers.outages import RetriedTask

# Of each kind of work. Each holds a connection to the database.
CARRYING_THREADS = 4


class Carrier:
    def __init__(self) -> None:
        self._couriers: dict[UUID, Courier] = {}
        self._finishing: dict[UUID, Callable[[], None]] = {}
        # A large checkpoint must hold up no report.
        self._pools = {work: ThreadPoolExecutor(CARRYING_THREADS) for work in ("report", "move_files")}
        self._tasks: dict[tuple[UUID, str], Future[bool]] = {}

    def follow(self, run_id: UUID, make: Callable[[], Courier]) -> Courier:
        if run_id not in self._couriers:
            self._couriers[run_id] = make()
        return self._couriers[run_id]

    def finish(self, run_id: UUID, make: Callable[[], Courier], done: Callable[[], None]) -> None:
        self._finishing[run_id] = done
        self.follow(run_id, make)

    def keep(self, run_ids: set[UUID]) -> None:
        self._couriers = {run_id: courier for run_id, courier in self._couriers.items() if run_id in run_ids}
        self._finishing = {run_id: done for run_id, done in self._finishing.items() if run_id in run_ids}

    def carry(self) -> None:
        self._tasks = {key: task for key, task in self._tasks.items() if not task.done()}
        for run_id, courier in self._couriers.copy().items():
            idle = [work for work in self._pools if (run_id, work) not in self._tasks]
            if run_id not in self._finishing:
                for work in idle:
                    self._start(run_id, work, getattr(courier, work))
            elif len(idle) == len(self._pools) and not courier.has_finished:
                self._start(run_id, "move_files", partial(_finish, courier, self._finishing[run_id]))

    def _start(self, run_id: UUID, pool: str, work: Callable[[], object]) -> None:
        task = RetriedTask(f"carry the reports of run {run_id}", work)
        self._tasks[run_id, pool] = self._pools[pool].submit(task.attempt)


def _finish(courier: Courier, done: Callable[[], None]) -> None:
    courier.finish()
    done()
