"""The words that code, API, pages and bundles share."""

from collections.abc import Iterable
from enum import StrEnum


class Phase(StrEnum):
    BASELINE = "baseline"
    TRAINING = "training"
    # For watching and tuning. It never touches the verdict.
    VALIDATION = "validation"
    EVALUATION = "evaluation"


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SCORED = "scored"
    ERROR = "error"


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    LOST = "lost"


class StopReason(StrEnum):
    USER = "user"
    SPENDING_LIMIT = "spending_limit"
    TIME_LIMIT = "time_limit"
    # Its worker was shut down.
    SHUTDOWN = "shutdown"
    # A cluster's scheduler took its nodes back.
    PREEMPTED = "preempted"


class RunKind(StrEnum):
    MANAGED = "managed"
    CUSTOM = "custom"
    EXTERNAL = "external"
    IMPORTED = "imported"


class Runtime(StrEnum):
    PROCESS = "process"
    BUBBLEWRAP = "bubblewrap"
    DOCKER = "docker"


# Every run has a place for these. Validation is shown and stored only where it was reported.
MAIN_PHASES = (Phase.BASELINE, Phase.TRAINING, Phase.EVALUATION)
HELD_OUT_PHASES = (Phase.BASELINE, Phase.EVALUATION)
# Each step of these scores another checkpoint, so their steps are never pooled.
CHECKPOINT_PHASES = (Phase.VALIDATION, Phase.EVALUATION)
EXECUTING = (Status.RUNNING, Status.STOPPING)
UNFINISHED = (Status.QUEUED, *EXECUTING)
LIMIT_REASONS = (StopReason.SPENDING_LIMIT, StopReason.TIME_LIMIT)


def phase_in(folders: Iterable[str], default: Phase) -> Phase:
    """Of imported results: the first of their folders that is named for a phase."""
    return next((Phase(name) for name in map(str.lower, folders) if name in list(Phase)), default)
