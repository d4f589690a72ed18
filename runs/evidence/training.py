"""What a comparison needs from the training attempts, in memory that does not grow with their number."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import fsum, sqrt

from runs.protocol.results import ResultRow
from runs.protocol.vocabulary import Outcome

# Attempts that name no step are taken in order, so many to a step.
STEPLESS_BATCH = 8
RISE_IN_STANDARD_ERRORS = 2


@dataclass(slots=True)
class _Rewards:
    count: int = 0
    total: float = 0
    squares: float = 0


class Training:
    def __init__(self, rows: Iterable[ResultRow], is_held_out: Callable[[ResultRow], bool]) -> None:
        self.leaked: set[str] = set()
        self.attempts = 0
        self.harnesses: set[str | None] = set()
        self._steps: dict[int, _Rewards] = {}
        for row in rows:
            if is_held_out(row):
                self.leaked.add(row.task_id)
            if row.reward is not None and row.outcome not in (None, Outcome.ERROR):
                step = self.attempts // STEPLESS_BATCH if row.step is None else row.step
                rewards = self._steps.setdefault(step, _Rewards())
                rewards.count += 1
                rewards.total += row.reward
                rewards.squares += row.reward**2
            self.attempts += 1
            self.harnesses.add(row.harness)

    def curve(self) -> list[tuple[int, float]]:
        return [(step, rewards.total / rewards.count) for step, rewards in sorted(self._steps.items())]

    def reward_rose(self) -> bool:
        """Whether the last third of the steps paid more than the first third, by more than noise."""
        steps = [rewards for _, rewards in sorted(self._steps.items())]
        if len(steps) < 2:
            return False
        third = max(len(steps) // 3, 1)
        (early, early_variance), (late, late_variance) = _mean(steps[:third]), _mean(steps[-third:])
        return late - early > RISE_IN_STANDARD_ERRORS * sqrt(early_variance + late_variance) + 1e-9


def _mean(steps: list[_Rewards]) -> tuple[float, float]:
    """The mean reward, and the variance of that mean."""
    count = sum(step.count for step in steps)
    mean = fsum(step.total for step in steps) / count
    return mean, max(fsum(step.squares for step in steps) / count - mean**2, 0) / count
