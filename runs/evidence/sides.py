"""The held-out attempts of one phase, reduced to what a comparison needs, and packed, since there may be millions."""

import marshal
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, KeysView, Mapping
from itertools import chain
from typing import NamedTuple

from runs.protocol.manifest import ResultRow
from runs.protocol.vocabulary import Outcome

_OUTCOMES = (None, *Outcome)
_GRADES: dict[Outcome | None, float] = {Outcome.PASSED: 1.0, Outcome.FAILED: 0.0}
_HEX = re.compile("[0-9a-f]{64}")


def task_key(environment: str | None, task_id: str) -> str:
    """What tasks are paired by. One id in two environments names two tasks, and no stored text holds a NUL."""
    return task_id if environment is None else f"{environment}\0{task_id}"


def key_of(row: ResultRow) -> str:
    return task_key(row.environment, row.task_id)


def split_key(key: str) -> tuple[str | None, str]:
    environment, _, task_id = key.rpartition("\0")
    return environment or None, task_id


class CompactAttempt(NamedTuple):
    number: int
    harness: str | None
    outcome: Outcome | None
    reward: float | None
    # Whether the reply was whole and held an answer. None when its grading does not say.
    readable: bool | None = None
    answerless: bool = False
    expected: str | None = None
    # The reply's hash, in fewer bytes.
    reply: bytes | str | None = None
    # In the order of `Usage`'s fields. Kept only for an attempt in a harness.
    usage: tuple[int | None, ...] | None = None

    def value(self, by_reward: bool) -> float | None:
        """None for an attempt that is missing."""
        if (graded := _GRADES.get(self.outcome)) is None:
            return self.reward if self.outcome == Outcome.SCORED else None
        return self.reward if by_reward and self.reward is not None else graded


class AttemptsByTask(Mapping[str, list[CompactAttempt]]):
    """By `task_key`. All are packed into one buffer, each with the offset of its task's previous attempt."""

    def __init__(self) -> None:
        self._packed = bytearray()
        self._latest: dict[str, int] = {}

    def add(self, key: str, attempt: CompactAttempt) -> None:
        previous, self._latest[key] = self._latest.get(key), len(self._packed)
        number, harness, outcome, *rest = attempt
        self._packed += marshal.dumps((previous, number, harness, _OUTCOMES.index(outcome), *rest))

    def __getitem__(self, key: str) -> list[CompactAttempt]:
        found, packed = [], memoryview(self._packed)
        at: int | None = self._latest[key]
        while at is not None:
            at, number, harness, outcome, *rest = marshal.loads(packed[at:])
            found.append(tuple.__new__(CompactAttempt, (number, harness, _OUTCOMES[outcome], *rest)))
        return found[::-1]

    def __contains__(self, key: object) -> bool:
        return key in self._latest

    def __iter__(self) -> Iterator[str]:
        return iter(self._latest)

    def __len__(self) -> int:
        return len(self._latest)

    def keys(self) -> KeysView[str]:
        return self._latest.keys()


def compact(row: ResultRow) -> CompactAttempt:
    usage = tuple(value for _, value in row.usage) if row.usage and row.harness else None
    if (grading := row.grading) is None:
        return CompactAttempt(row.attempt, row.harness, row.outcome, row.reward, usage=usage)
    readable = None if grading.is_only_a_hash else grading.answer is not None and not grading.truncated
    answerless = readable is not None and grading.answer is None
    reply = _shortened(grading.reply_sha256)
    return CompactAttempt(
        row.attempt, row.harness, row.outcome, row.reward, readable, answerless, grading.expected, reply, usage
    )


def _shortened(digest: str | None) -> bytes | str | None:
    """Equal only if the texts are. A program may report any text as a hash."""
    return bytes.fromhex(digest) if digest and _HEX.fullmatch(digest) else digest


class Side:
    """With `last_look`, only the attempts of the highest step count. Those with no step come after all others."""

    def __init__(self, rows: Iterable[ResultRow], *, last_look: bool = False) -> None:
        self.step: int | None = None
        self.steps: set[int | None] = set()
        # The ids that are no keys of `tasks`: those of earlier looks, and those in a named environment.
        self._other_ids: set[str] = set()
        self._last_look = last_look
        self._clear()
        for row in rows:
            if last_look:
                self._note_look(row)
            if row.environment is not None:
                self._other_ids.add(row.task_id)
            if self.counts(row):
                self._add(key_of(row), compact(row))

    def counts(self, row: ResultRow) -> bool:
        return not self._last_look or row.step == self.step

    def ever_had(self, task_id: str) -> bool:
        return task_id in self.tasks or task_id in self._other_ids

    def attempts(self) -> Iterator[CompactAttempt]:
        return chain.from_iterable(self.tasks.values())

    def harnesses(self) -> set[str | None]:
        return self._harnesses

    def attempts_per_task(self) -> int:
        """The usual number for one harness. One attempt that was lost or repeated does not change it."""
        groups: Iterable[int] = map(len, self.tasks.values())
        if len(self._harnesses) > 1:
            groups = (
                n for attempts in self.tasks.values() for n in Counter(each.harness for each in attempts).values()
            )
        counts = Counter(groups)
        return max(counts, key=lambda n: (counts[n], n))

    def within(self, harnesses: Collection[str]) -> "Side":
        part = Side([])
        for key, attempts in self.tasks.items():
            for attempt in attempts:
                if attempt.harness in harnesses:
                    part._add(key, attempt)
        return part

    def only(self, keys: Iterable[str]) -> "Side":
        part = Side([], last_look=self._last_look)
        part.step, part.steps = self.step, self.steps
        for key in keys:
            for attempt in self.tasks.get(key, []):
                part._add(key, attempt)
        return part

    def drop_restarts(self, wanted: int) -> None:
        """A restarted job repeats its attempts under the same numbers. Of those, the first `wanted` results count.

        The first, because a later start may have loaded a checkpoint. Ranks repeat numbers too, but on both sides.
        """
        if not any(len(attempts) > wanted for attempts in self.tasks.values()):
            return
        tasks = self.tasks
        self._clear()
        for key, attempts in tasks.items():
            for harness in dict.fromkeys(each.harness for each in attempts):
                own = [each for each in attempts if each.harness == harness]
                if len({each.number for each in own}) <= wanted < len(own):
                    own = _first_results(own, wanted)
                for attempt in own:
                    self._add(key, attempt)

    def _clear(self) -> None:
        self.tasks = AttemptsByTask()
        # Noted on the way in, because unpacking every attempt takes time.
        self._harnesses: set[str | None] = set()
        self.environments: set[str | None] = set()
        self.has_scored = self.has_answerless_pass = False

    def _add(self, key: str, attempt: CompactAttempt) -> None:
        self.tasks.add(key, attempt)
        self._harnesses.add(attempt.harness)
        self.environments.add(split_key(key)[0])
        self.has_scored |= attempt.outcome == Outcome.SCORED
        self.has_answerless_pass |= attempt.answerless and attempt.outcome == Outcome.PASSED

    def _note_look(self, row: ResultRow) -> None:
        if not self.steps or (self.step is not None and (row.step is None or row.step > self.step)):
            self._other_ids.update(self.tasks)
            self.step = row.step
            self._clear()
        self.steps.add(row.step)
        if row.step != self.step:
            self._other_ids.add(row.task_id)


def _first_results(attempts: list[CompactAttempt], wanted: int) -> list[CompactAttempt]:
    """An attempt that the restart cut short has no result, and gives way to its repeat."""
    return sorted(attempts, key=lambda each: each.value(by_reward=False) is None)[:wanted]
