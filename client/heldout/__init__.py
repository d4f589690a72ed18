"""Report attempts and metrics from a training script. See also `heldout.trl` and `heldout.api`."""

from heldout.reporting import Attempt, attempt, emit, fail, metrics, task_id

__all__ = ["Attempt", "attempt", "emit", "fail", "metrics", "task_id"]
