"""Held-out attempts without their texts, and packed, because there may be millions."""

import marshal
import re
from collections.abc import Iterator, KeysView, Mapping
from typing import NamedTuple

from runs.protocol.results import ResultRow
from runs.protocol.vocabulary import Outcome

_OUTCOMES = (None, *Outcome)
_GRADES: dict[Outcome | None, float] = {Outcome.PASSED: 1.0, Outcome.FAILED: 0.0}
_HEX = re.compile("[0-9a-f]{64}")


class Try(NamedTuple):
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


class Tries(Mapping[str, list[Try]]):
    """By task. They lie end to end in one buffer, where each says where the task's previous one is."""

    def __init__(self) -> None:
        self._packed = bytearray()
        self._latest: dict[str, int] = {}

    def add(self, task_id: str, attempt: Try) -> None:
        previous, self._latest[task_id] = self._latest.get(task_id), len(self._packed)
        number, harness, outcome, *rest = attempt
        self._packed += marshal.dumps((previous, number, harness, _OUTCOMES.index(outcome), *rest))

    def __getitem__(self, task_id: str) -> list[Try]:
        found, packed = [], memoryview(self._packed)
        at: int | None = self._latest[task_id]
        while at is not None:
            at, number, harness, outcome, *rest = marshal.loads(packed[at:])
            found.append(tuple.__new__(Try, (number, harness, _OUTCOMES[outcome], *rest)))
        return found[::-1]

    def __contains__(self, task_id: object) -> bool:
        return task_id in self._latest

    def __iter__(self) -> Iterator[str]:
        return iter(self._latest)

    def __len__(self) -> int:
        return len(self._latest)

    def keys(self) -> KeysView[str]:
        return self._latest.keys()


def reduced(row: ResultRow) -> Try:
    usage = tuple(value for _, value in row.usage) if row.usage and row.harness else None
    if (grading := row.grading) is None:
        return Try(row.attempt, row.harness, row.outcome, row.reward, usage=usage)
    readable = None if grading.is_only_a_hash else grading.answer is not None and not grading.truncated
    answerless = readable is not None and grading.answer is None
    reply = _shortened(grading.reply_sha256)
    return Try(row.attempt, row.harness, row.outcome, row.reward, readable, answerless, grading.expected, reply, usage)


def _shortened(digest: str | None) -> bytes | str | None:
    """Equal only if the texts are. A program may report any text as a hash."""
    return bytes.fromhex(digest) if digest and _HEX.fullmatch(digest) else digest
