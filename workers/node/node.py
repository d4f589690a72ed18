"""One node's part of a cluster job. It starts the keeper, and passes on to it the orders in the job's folder."""

import os
import socket
import threading
import time
from contextlib import suppress

from heldout.capture.log import Log
from heldout.files import OpenFiles
from runs.protocol.vocabulary import StopReason
from runs.runtimes.clusters.exchange import Briefing, JobFolder
from runs.runtimes.clusters.scheduler import NODE_ADDRESS_VARIABLE
from runs.runtimes.environment import find_gpus
from runs.runtimes.folder import Assignment, Ending, JobError, write_whole
from runs.runtimes.keeper import NEVER_STARTED
from runs.runtimes.processes import RUN_VARIABLE
from workers.supervisor.link import KeeperLink

TICK_SECONDS = 0.25
OPEN_FILES_SECONDS = 1


class Node:
    def __init__(self, job: JobFolder, rank: int, briefing: Briefing, signalled: threading.Event) -> None:
        self._job = job
        self._rank = rank
        self._briefing = briefing
        self._signalled = signalled
        self._folder = job.nodes[rank]
        # The one reading of the wall clock, which can be set.
        claimed_at = time.monotonic() - max(time.time() - briefing.allocated_at, 0)
        self._assignment = briefing.assignment.model_copy(update={"claimed_at": claimed_at, "node": rank})

    def run(self) -> None:
        """Returns when this node's last process is gone and its folder holds an ending."""
        try:
            if cause := self._wait_for_start():
                self._end_unstarted(cause)
            else:
                self._folder.assign(self._own_assignment())
                self._keep()
        except JobError as error:
            self._end_unstarted(Ending(failure=str(error)))
        ending = self._folder.ending()
        assert ending
        if not (self._cause() or ending.succeeded):
            self._job.blame(self._named(ending))
        self._job.mark_exited(self._rank)

    def _wait_for_start(self) -> Ending | None:
        """For the files, and on the other nodes also for node 0 to unpack the code. Returns what came between."""
        deadline = self._assignment.deadline
        while not (cause := self._cause()):
            orders = self._job.orders()
            if orders and orders.stop:
                return Ending(stopped=orders.stop)
            if deadline and self._assignment.elapsed() >= deadline.seconds:
                return Ending(stopped=deadline.reason)
            if orders and orders.staged and (self._rank == 0 or self._job.is_prepared()):
                return None
            time.sleep(TICK_SECONDS)
        return cause

    def _end_unstarted(self, cause: Ending) -> None:
        sentence = cause.failure or cause.lost or NEVER_STARTED
        Log(self._folder.log, self._assignment.log_limit_mb).note(sentence)
        self._folder.end(cause.model_copy(update={"seconds": self._assignment.elapsed()}))

    def _keep(self) -> None:
        link, ended = KeeperLink(self._folder, start=True), threading.Event()
        link.order(secrets=self._briefing.secrets)
        threads = [threading.Thread(target=self._relay, args=[link, ended], daemon=True)]
        # A recipe publishes only whole checkpoints.
        if self._briefing.software is None and self._assignment.spec.outputs:
            threads.append(threading.Thread(target=self.note_open_files, args=[ended], daemon=True))
        for thread in threads:
            thread.start()
        link.wait()
        ended.set()
        for thread in threads:
            thread.join()

    def note_open_files(self, ended: threading.Event) -> None:
        """The courier may be on another host, which cannot see what is being written on this one."""
        files, noted = OpenFiles(RUN_VARIABLE, str(self._assignment.run_id)), None
        while not ended.wait(OPEN_FILES_SECONDS):
            files.refresh()
            with suppress(OSError):
                if (inodes := files.inodes(self._folder.work.stat().st_dev)) != noted:
                    self._job.note_open(self._rank, inodes)
                    noted = inodes

    def _relay(self, link: KeeperLink, ended: threading.Event) -> None:
        while not ended.wait(TICK_SECONDS):
            if cause := self._cause():
                link.order(stop=cause.stopped, failure=cause.failure or cause.lost)
            elif reason := self._folder.stop_reason():
                self._job.blame(Ending(stopped=reason))
            elif (orders := self._job.orders()) and orders.stop:
                link.order(stop=orders.stop)

    def _cause(self) -> Ending | None:
        """Why the whole job is to end. A scheduler may signal one node alone."""
        if self._signalled.is_set() and not self._job.cause():
            self._job.blame(Ending(stopped=StopReason.PREEMPTED))
        return self._job.cause()

    def _named(self, ending: Ending) -> Ending:
        """A recipe's processes name themselves."""
        if len(self._job.nodes) == 1 or (self._briefing.software and ending.failure):
            return ending
        sentences = {"failure": ending.failure, "lost": ending.lost}
        name = self._job.name_of(self._rank)
        return ending.model_copy(update={kind: f"{name}: {text}" for kind, text in sentences.items() if text})

    def _own_assignment(self) -> Assignment:
        spec = self._assignment.spec
        if self._briefing.software:
            # It loads every adapter and grader, which a custom run need not pay for.
            from workers.clusters.software import require_software

            require_software(self._briefing.software)
        gpus = [gpu["id"] for gpu in find_gpus()][: spec.gpus] if spec.gpus else []
        if len(gpus) < spec.gpus:
            raise JobError(
                f"The run needs {spec.gpus} GPUs on each node, and {socket.gethostname()} shows {len(gpus)}."
            )
        spec = spec.model_copy(update={"env": self._rendezvous_variables() | spec.env})
        if self._rank == 0:
            return self._assignment.model_copy(update={"spec": spec, "gpu_ids": gpus})
        # Node 0 has put these in the folders that all share.
        spec = spec.model_copy(update={"code": None})
        return self._assignment.model_copy(update={"spec": spec, "gpu_ids": gpus, "folders": {}})

    def _rendezvous_variables(self) -> dict[str, str]:
        """torchrun reads those that begin with PET_, so it needs no options."""
        spec, is_recipe = self._assignment.spec, self._briefing.software is not None
        if is_recipe and spec.nodes == 1:
            return {}
        if self._rank == 0:
            own = os.environ.get(NODE_ADDRESS_VARIABLE) or socket.gethostname()
            write_whole(self._job.rendezvous, f"{own if spec.nodes > 1 else '127.0.0.1'} {_free_port()}")
        address, port = self._job.rendezvous.read_text().split()
        variables = {"MASTER_ADDR": address, "MASTER_PORT": port, "NNODES": str(spec.nodes)}
        variables |= {"NODE_RANK": str(self._rank), "NPROC_PER_NODE": str(max(spec.gpus, 1))}
        if is_recipe:
            return variables
        as_options = {f"PET_{name}": value for name, value in variables.items()}
        return variables | as_options | {"RANK": str(self._rank), "WORLD_SIZE": str(spec.nodes)}


def _free_port() -> int:
    """Jobs share nodes, so no fixed port will do."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
