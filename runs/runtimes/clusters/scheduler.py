"""What Heldout asks of a scheduler, and what it tells the process that it has the scheduler start on each node."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Protocol
from uuid import UUID

NODE_ARGUMENTS = ("-P", "-m", "workers.node")
# The scheduler's adapter sets these on each node: the job's id as `submit` returned it, and the node's number from 0.
JOB_ID_VARIABLE = "HELDOUT_JOB_ID"
NODE_RANK_VARIABLE = "HELDOUT_NODE_RANK"
# Where the other nodes reach this one. Without it, by its host name.
NODE_ADDRESS_VARIABLE = "HELDOUT_NODE_ADDRESS"
TOKEN_VARIABLE = "HELDOUT_JOB_TOKEN"
# The reason of a run whose job got its nodes while the console or the worker was away.
NEVER_BRIEFED = "The job got no orders from the console, so its command was never started."


@dataclass(frozen=True)
class Submission:
    """One process on each of `nodes` nodes, started together and never restarted."""

    # A DNS label. Submitting it again must not make a second job where the scheduler can prevent that.
    name: str
    run_id: UUID
    command: list[str]
    env: dict[str, str]
    # For TOKEN_VARIABLE. It must not show in a listing of jobs.
    token: str
    nodes: int
    # These three are for each node.
    gpus: int
    cpus: int
    memory_mb: int | None
    # The scheduler's own deadline, from the start of the allocation. The job ends itself earlier.
    seconds: int
    # From SIGTERM to SIGKILL, where a job can ask for that.
    grace_seconds: int
    # The only folders under the cluster's that the job needs: its run's, and its team's cache.
    folders: list[str]


class State(StrEnum):
    WAITING = "waiting"
    # It holds its nodes, also while it is being set up or torn down.
    RUNNING = "running"
    # In the rest, no process is left. This one is for a job that exited by itself, with whatever code.
    EXITED = "exited"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed out"
    # Also evicted, or put back in the queue.
    PREEMPTED = "preempted"
    NODE_FAILED = "node failed"


@dataclass(frozen=True)
class Allocation:
    id: str
    name: str
    state: State
    # The scheduler's own words for why it waits, or why it ended.
    reason: str = ""
    # The bill runs between these two. Either is None until it has happened, or if the scheduler has forgotten it.
    started_at: datetime | None = None
    ended_at: datetime | None = None
    nodes: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state not in (State.WAITING, State.RUNNING)


class Rejected(Exception):
    """The scheduler answered that it will not take the job. Its words become the run's reason."""


class Unreachable(Exception):
    """There was no answer, so what was asked may or may not have happened."""


class Scheduler(Protocol):
    def submit(self, submission: Submission) -> str:
        """Returns the job's id."""

    def allocations(self) -> list[Allocation]:
        """Every job of Heldout's that the scheduler still knows, ended ones too. One call serves all runs."""

    def cancel(self, job_id: str) -> None:
        """SIGTERM and then SIGKILL. The job stays listed as running while any process is left. It may be repeated."""

    def forget(self, job_id: str) -> None:
        """Removes whatever an ended job has left with the scheduler. It may be repeated."""
