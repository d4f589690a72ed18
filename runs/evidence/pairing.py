"""Pairs two sides by task, and finds the tasks that changed. Attempts at one task are not independent samples."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from math import fsum, isclose
from statistics import fmean
from typing import Literal, NamedTuple

from runs.evidence.comparison import Unavailable
from runs.evidence.record import ResultLine
from runs.evidence.sides import CompactAttempt, Side, compact, key_of

ROUNDING = 1e-12

Kind = Literal["fixed", "regressed"]


def change(before: float, after: float) -> float:
    """Equal means can differ in their last bit, and a sign test would count that as a change."""
    return 0.0 if isclose(before, after, rel_tol=ROUNDING, abs_tol=ROUNDING) else after - before


class Match(NamedTuple):
    """The attempts that count, for one task under one harness."""

    before: list[CompactAttempt]
    after: list[CompactAttempt]
    # The number of attempts that each side should have.
    slots: int

    @property
    def missing(self) -> int:
        return self.slots - min(len(self.before), len(self.after))


class Pair(NamedTuple):
    key: str
    before: float
    after: float

    @property
    def difference(self) -> float:
        return change(self.before, self.after)


class Pairs:
    """In columns, which take a fifth of the memory."""

    def __init__(self) -> None:
        self._keys: list[str] = []
        self.before, self.after = array("d"), array("d")

    def add(self, key: str, before: float, after: float) -> None:
        self._keys.append(key)
        self.before.append(before)
        self.after.append(after)

    def differences(self) -> "array[float]":
        return array("d", map(change, self.before, self.after))

    def __iter__(self) -> Iterator[Pair]:
        return map(Pair, self._keys, self.before, self.after)

    def __len__(self) -> int:
        return len(self._keys)


@dataclass
class Pairing:
    baseline: Side
    evaluation: Side
    by_reward: bool
    # The least and the greatest value that a missing attempt could have had.
    low: float
    high: float
    # In order of key.
    pairs: Pairs = field(default_factory=Pairs)
    missing: int = 0
    averaged: bool = False

    def task_keys(self) -> list[str]:
        before = self.baseline.tasks
        return sorted(chain(before, (key for key in self.evaluation.tasks if key not in before)))

    def matches(self, key: str) -> list[Match]:
        before, after = _by_harness(self.baseline, key), _by_harness(self.evaluation, key)
        return [self._match(before.get(name, []), after.get(name, [])) for name in before | after]

    def whole_matches(self, key: str) -> list[Match]:
        return [match for match in self.matches(key) if match.before and match.after]

    def mean(self, attempts: list[CompactAttempt], slots: int = 0, stand_in: float = 0) -> float:
        absent = max(slots - len(attempts), 0)
        total = fsum([each.value(self.by_reward) or 0 for each in attempts]) + absent * stand_in
        return total / (len(attempts) + absent)

    def worst_differences(self, direction: int) -> Iterator[float]:
        """Each task's difference, had everything missing gone against a change in that direction."""
        before, after = (self.high, self.low) if direction > 0 else (self.low, self.high)
        for key in self.task_keys():
            scores = [
                (self.mean(match.before, match.slots, before), self.mean(match.after, match.slots, after))
                if match.before and match.after
                else (before, after)
                for match in self.matches(key)
            ]
            yield change(fmean(first for first, _ in scores), fmean(second for _, second in scores))

    def _match(self, before: list[CompactAttempt], after: list[CompactAttempt]) -> Match:
        return Match(self._counted(before, after), self._counted(after, before), max(len(before), len(after)))

    def _counted(self, attempts: list[CompactAttempt], others: list[CompactAttempt]) -> list[CompactAttempt]:
        if len(attempts) > len(others):
            # Extra attempts on one side, such as retries of failures, would bias the task's score.
            numbers = {other.number for other in others}
            attempts = sorted(attempts, key=lambda each: (each.number not in numbers, each.number))[: len(others)]
        return [each for each in attempts if each.value(self.by_reward) is not None]


def pair(baseline: Side, evaluation: Side, by_reward: bool = False) -> Pairing:
    by_reward = by_reward or baseline.has_scored or evaluation.has_scored
    rewards = (each.value(True) for each in chain(baseline.attempts(), evaluation.attempts()))
    values = array("d", (value for value in rewards if value is not None) if by_reward else (0, 1))
    pairing = Pairing(baseline, evaluation, by_reward, min(values, default=0), max(values, default=0))
    pairing.averaged = by_reward
    for key in pairing.task_keys():
        _add(pairing, key)
    return pairing


def _add(pairing: Pairing, key: str) -> None:
    matches = pairing.matches(key)
    pairing.missing += sum(match.missing for match in matches)
    if whole := [match for match in matches if match.before and match.after]:
        before = fmean([pairing.mean(match.before) for match in whole])
        pairing.pairs.add(key, before, fmean([pairing.mean(match.after) for match in whole]))
        pairing.averaged |= len(whole) > 1 or len(whole[0].before) > 1 or len(whole[0].after) > 1


def _by_harness(side: Side, key: str) -> dict[str | None, list[CompactAttempt]]:
    grouped: dict[str | None, list[CompactAttempt]] = {}
    for each in side.tasks.get(key, []):
        grouped.setdefault(each.harness, []).append(each)
    return grouped


def require_shared_tasks(baseline: Side, evaluation: Side) -> None:
    if baseline.tasks.keys().isdisjoint(evaluation.tasks.keys()):
        raise Unavailable("different_tasks", "No task id appears on both sides, so there is nothing to pair.")


def require_same_settings(baseline: Side, evaluation: Side) -> None:
    if baseline.harnesses() != evaluation.harnesses():
        raise Unavailable("different_settings", "The two sides used different harnesses.")
    if (before := baseline.attempts_per_task()) != (after := evaluation.attempts_per_task()):
        raise Unavailable(
            "different_settings", f"Attempts per task differ: {before} on one side, {after} on the other."
        )


@dataclass(frozen=True)
class Change:
    pair: Pair
    # Where a task has several attempts: one that shows the change.
    before: ResultLine
    after: ResultLine


def changed_pairs(pairing: Pairing, kind: Kind) -> list[Pair]:
    """The largest change first."""
    direction = 1 if kind == "fixed" else -1
    pairs = (pair for pair in pairing.pairs if pair.difference * direction > 0)
    # They come in order of key, which a stable sort keeps among equals.
    return sorted(pairs, key=lambda pair: abs(pair.difference), reverse=True)


def changes_of(
    pairing: Pairing, pairs: list[Pair], before: Iterable[ResultLine], after: Iterable[ResultLine]
) -> list[Change]:
    """The rows may be a whole phase, or only those of these tasks."""
    compared = filter(pairing.baseline.counts, before), filter(pairing.evaluation.counts, after)
    return illustrated(pairs, *compared, pairing.by_reward)


def illustrated(
    pairs: list[Pair], before: Iterable[ResultLine], after: Iterable[ResultLine], by_reward: bool
) -> list[Change]:
    """From rows that were compared. A pair whose rows are lost is left out."""
    directions = {pair.key: 1 if pair.difference > 0 else -1 for pair in pairs}
    firsts, seconds = _examples(before, directions, -1, by_reward), _examples(after, directions, 1, by_reward)
    whole = (pair for pair in pairs if pair.key in firsts and pair.key in seconds)
    return [Change(pair, firsts[pair.key], seconds[pair.key]) for pair in whole]


def _examples(
    rows: Iterable[ResultLine], directions: dict[str, int], side: int, by_reward: bool
) -> dict[str, ResultLine]:
    best: dict[str, tuple[float, ResultLine]] = {}
    for row in rows:
        if (key := key_of(row)) in directions and (value := compact(row).value(by_reward)) is not None:
            fit = value * side * directions[key]
            if key not in best or fit > best[key][0]:
                best[key] = fit, row
    return {key: row for key, (_, row) in best.items()}
