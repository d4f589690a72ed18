"""The held-out attempts of one phase, reduced to what a comparison needs."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from runs.protocol.events import Usage
from runs.protocol.results import ResultRow
from runs.protocol.vocabulary import Outcome


class Try(NamedTuple):
    """One attempt, without its texts: there may be millions."""

    number: int
    harness: str | None
    outcome: Outcome | None
    reward: float | None
    # Whether the reply was whole and held an answer. None when its grading does not say.
    readable: bool | None
    answerless: bool
    expected: str | None
    reply: str | None
    # Kept only for an attempt in a harness.
    usage: Usage | None = None

    def value(self, by_reward: bool) -> float | None:
        """None for an attempt that is missing."""
        if self.outcome in (None, Outcome.ERROR):
            return None
        if self.outcome == Outcome.SCORED or (by_reward and self.reward is not None):
            return self.reward
        return float(self.outcome == Outcome.PASSED)


class Side:
    """With `last_look`, only the attempts of the highest step count. Those with no step come after all others."""

    def __init__(self, rows: Iterable[ResultRow], *, last_look: bool = False) -> None:
        self.tasks: dict[str, list[Try]] = {}
        self.step: int | None = None
        self.steps: set[int | None] = set()
        self._earlier_tasks: set[str] = set()
        self._last_look = last_look
        for row in rows:
            if last_look:
                self._note_look(row)
            if self.counts(row):
                self.tasks.setdefault(row.task_id, []).append(reduced(row))

    def counts(self, row: ResultRow) -> bool:
        return not self._last_look or row.step == self.step

    def ever_had(self, task_id: str) -> bool:
        return task_id in self.tasks or task_id in self._earlier_tasks

    def harnesses(self) -> set[str | None]:
        return {each.harness for tries in self.tasks.values() for each in tries}

    def attempts_per_task(self) -> int:
        """The usual number for one harness. One attempt that was lost or repeated does not change it."""
        counts = Counter(n for tries in self.tasks.values() for n in Counter(each.harness for each in tries).values())
        return max(counts, key=lambda n: (counts[n], n))

    def within(self, harnesses: Collection[str]) -> "Side":
        part = Side([])
        for task_id, tries in self.tasks.items():
            if kept := [each for each in tries if each.harness in harnesses]:
                part.tasks[task_id] = kept
        return part

    def keep_only(self, task_ids: Iterable[str]) -> None:
        self.tasks = {task_id: self.tasks[task_id] for task_id in task_ids}

    def _note_look(self, row: ResultRow) -> None:
        if not self.steps or (self.step is not None and (row.step is None or row.step > self.step)):
            self._earlier_tasks.update(self.tasks)
            self.tasks, self.step = {}, row.step
        self.steps.add(row.step)
        if row.step != self.step:
            self._earlier_tasks.add(row.task_id)


def reduced(row: ResultRow) -> Try:
    usage = row.usage if row.harness else None
    if (grading := row.grading) is None:
        return Try(row.attempt, row.harness, row.outcome, row.reward, None, False, None, None, usage)
    readable = None if grading.is_only_a_hash else grading.answer is not None and not grading.truncated
    answerless = readable is not None and grading.answer is None
    return Try(
        row.attempt,
        row.harness,
        row.outcome,
        row.reward,
        readable,
        answerless,
        grading.expected,
        grading.reply_sha256,
        usage,
    )
