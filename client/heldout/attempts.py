"""One try at one task, numbered and timed."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from heldout.encoding import scalar, to_json
from heldout.process import PROCESS
from heldout.reporting import emit

PHASES = ("baseline", "training", "validation", "evaluation")
NO_RESULT = "The attempt ended without a result."


def task_id(content: Any) -> str:
    """An id made from the task's content, so that it is the same in every phase, process and run."""
    return hashlib.sha256(to_json(content, sort_keys=True).encode()).hexdigest()[:32]


class Attempt:
    """Use `attempt()`, unless the work does not fit in a `with` block: then call `result` and `complete`."""

    def __init__(
        self,
        phase: str,
        task_id: str | int,
        *,
        step: int | None = None,
        harness: str | None = None,
        group: str | int | None = None,
        **fields: Any,
    ) -> None:
        if phase not in PHASES:
            raise ValueError(f"phase must be one of {', '.join(PHASES)}; got {phase!r}.")
        self.phase, self.task_id, self.step = phase, task_id, step
        identity = {"phase": phase, "task_id": task_id, "step": step, "harness": harness, "group": group}
        # The console reads 7 and "7" as one name.
        self.number = PROCESS.next_attempt(tuple(str(scalar(part)) for part in identity.values()))
        self._identity = {**identity, "attempt": self.number, "source": PROCESS.source}
        self._fields = fields
        self._result: dict[str, Any] = {"outcome": "error", "message": NO_RESULT}
        self._started: float | None = None

    def start(self) -> None:
        self._started = time.monotonic()
        emit({"kind": "task_started", **self._identity})

    def result(self, *, passed: bool | None = None, reward: float | None = None, **fields: Any) -> None:
        """`passed` gives the outcome passed or failed; a reward alone gives scored. `fields` go into the event."""
        if passed is None and reward is None:
            raise ValueError("A result needs passed=True or False, a reward, or both.")
        verdict = scalar(passed)
        if verdict not in (None, True, False):
            raise ValueError(f"passed must be True or False; got {passed!r}. Give a score as reward.")
        outcome = "scored" if verdict is None else "passed" if verdict else "failed"
        self._fields.update(fields)
        self._result = {"outcome": outcome, "reward": reward}

    def error(self, message: str) -> None:
        """The infrastructure failed, so this attempt is missing data. It is not the model's failure."""
        self._result = {"outcome": "error", "reward": None, "message": message}

    def complete(self) -> None:
        duration = None if self._started is None else round((time.monotonic() - self._started) * 1000, 3)
        emit({"kind": "task_completed", "duration_ms": duration, **self._fields, **self._result, **self._identity})

    def repeat_as(self, phase: str) -> None:
        """Report the same result in another phase too."""
        emit({"kind": "task_completed", **self._fields, **self._result, **self._identity, "phase": phase})


@contextmanager
def attempt(phase: str, task_id: str | int, **fields: Any) -> Iterator[Attempt]:
    """Report the block as one attempt. An exception makes it an `error`, and is raised again."""
    current = Attempt(phase, task_id, **fields)
    current.start()
    try:
        yield current
    except BaseException as error:
        current.error(f"{type(error).__name__}: {error}")
        raise
    finally:
        current.complete()
