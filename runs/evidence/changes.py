"""The tasks whose score changed, with what was answered before and after."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from runs.evidence.pairing import Pair, Pairing
from runs.evidence.record import ResultLine
from runs.evidence.tries import reduced

Kind = Literal["fixed", "regressed"]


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
    # They come in order of id, which a stable sort keeps among equals.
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
    directions = {pair.task_id: 1 if pair.difference > 0 else -1 for pair in pairs}
    firsts, seconds = _examples(before, directions, -1, by_reward), _examples(after, directions, 1, by_reward)
    whole = (pair for pair in pairs if pair.task_id in firsts and pair.task_id in seconds)
    return [Change(pair, firsts[pair.task_id], seconds[pair.task_id]) for pair in whole]


def _examples(
    rows: Iterable[ResultLine], directions: dict[str, int], side: int, by_reward: bool
) -> dict[str, ResultLine]:
    best: dict[str, tuple[float, ResultLine]] = {}
    for row in rows:
        if row.task_id in directions and (value := reduced(row).value(by_reward)) is not None:
            fit = value * side * directions[row.task_id]
            if row.task_id not in best or fit > best[row.task_id][0]:
                best[row.task_id] = fit, row
    return {task_id: row for task_id, (_, row) in best.items()}
