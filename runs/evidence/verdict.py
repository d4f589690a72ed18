"""The verdict rule, for a whole comparison and for each harness.

The interval and the test must agree, and still agree when every missing result goes against them.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import NamedTuple

from runs.evidence.comparison import Cell, Comparison, Gain, HarnessRow, Transfer, Verdict
from runs.evidence.pairing import Pairing, pair
from runs.evidence.sides import Side
from runs.evidence.statistics import (
    ALPHA,
    Cells,
    Interval,
    mcnemar,
    newcombe,
    score_interval,
    sign_flip,
    sign_flip_bound,
    t_interval,
)
from runs.protocol.events import Usage

_Test = Callable[[Sequence[float]], float]
_VERDICTS: dict[int, Verdict] = {1: "improved", 0: "inconclusive", -1: "regressed"}

# A program may put anything in `harness`, and each row costs a test.
MOST_HARNESSES = 64


class _Estimate(NamedTuple):
    difference: float
    interval: Interval | None
    p_value: float

    def direction(self, alpha: float) -> int:
        if self.interval is None or self.p_value >= alpha:
            return 0
        return int(self.interval[0] > 0) - int(self.interval[1] < 0)


def decide(pairing: Pairing, alpha: float = ALPHA, *, bounded: bool = False) -> Comparison:
    """The verdict and its figures. With `bounded`, a bound stands in for the sign-flip test's resampling."""
    comparison = Comparison(verdict="inconclusive", pairs=len(pairing.pairs), missing=pairing.missing, alpha=alpha)
    if not pairing.pairs:
        return comparison
    cells = None if pairing.averaged else _cells(pairing)
    test = sign_flip_bound if bounded else sign_flip
    estimate = _of_cells(cells) if cells else _of_differences(pairing.pairs.differences(), test)
    direction = estimate.direction(alpha)
    if direction and pairing.missing and _worst_case(pairing, cells, direction, test).direction(alpha) != direction:
        direction = 0
    figures = {
        "verdict": _VERDICTS[direction],
        "method": "mcnemar" if cells else "sign_flip",
        "measure": "reward" if pairing.by_reward else "pass_rate",
        "baseline_score": fmean(pairing.pairs.before),
        "evaluation_score": fmean(pairing.pairs.after),
    }
    return comparison.model_copy(update=figures | estimate._asdict() | (asdict(cells) if cells else {}))


def could_have_regressed(pairing: Pairing, alpha: float) -> bool:
    """Whether there is a significant fall, once every missing result is taken for a loss."""
    if not pairing.pairs:
        return bool(pairing.missing)
    return _worst_case(pairing, None if pairing.averaged else _cells(pairing), 1, sign_flip).direction(alpha) < 0


def gain_of(pairing: Pairing, alpha: float) -> Gain:
    return gain_from(decide(pairing, alpha))


def gain_from(found: Comparison) -> Gain:
    figures = {name: getattr(found, name) for name in Gain.model_fields.keys() - {"before", "after"}}
    return Gain(**figures, before=found.baseline_score, after=found.evaluation_score)


def _cells(pairing: Pairing) -> Cells:
    counts = Counter(zip(pairing.pairs.before, pairing.pairs.after, strict=True))
    return Cells(both_passed=counts[1, 1], fixed=counts[0, 1], regressed=counts[1, 0], both_failed=counts[0, 0])


def _of_cells(cells: Cells) -> _Estimate:
    return _Estimate(cells.difference, newcombe(cells), mcnemar(cells.fixed, cells.regressed))


def _of_differences(differences: Sequence[float], test: _Test) -> _Estimate:
    return _Estimate(fmean(differences), t_interval(differences), test(differences))


def _worst_case(pairing: Pairing, cells: Cells | None, direction: int, test: _Test) -> _Estimate:
    if cells is None:
        return _of_differences(array("d", pairing.worst_differences(direction)), test)
    if direction > 0:
        return _of_cells(replace(cells, regressed=cells.regressed + pairing.missing))
    return _of_cells(replace(cells, fixed=cells.fixed + pairing.missing))


def transfer_of(
    pairing: Pairing, alpha: float, trained: Collection[str] | None = None, warm: Side | None = None
) -> Transfer | None:
    """The comparison for each harness, or None when no attempt names one.

    `trained` names the harnesses that were trained on, if that is known.
    """
    names = sorted(filter(None, pairing.baseline.harnesses()))
    if not pairing.pairs or not 0 < len(names) <= MOST_HARNESSES:
        return None
    # Of several harnesses, one would look improved by chance too often.
    level = alpha / len(names)
    rows = [_row(name, pairing, level, None if trained is None else name in trained, warm) for name in names]
    others = [row.harness for row in rows if row.trained_on is False]
    return Transfer(
        harnesses=sorted(rows, key=lambda row: not row.trained_on),
        alpha=level,
        not_trained_on=gain_of(_within(pairing, others), alpha) if others else None,
    )


def _within(whole: Pairing, names: list[str]) -> Pairing:
    return pair(whole.baseline.within(names), whole.evaluation.within(names), whole.by_reward)


def _row(name: str, whole: Pairing, alpha: float, trained_on: bool | None, warm: Side | None) -> HarnessRow:
    pairing = _within(whole, [name])
    since_warm = pair(warm.within([name]), pairing.evaluation, whole.by_reward) if warm else None
    return HarnessRow(
        harness=name,
        trained_on=trained_on,
        baseline=_cell(pairing, pairing.baseline, pairing.pairs.before),
        warm_start=since_warm and _cell(since_warm, since_warm.baseline, since_warm.pairs.before),
        evaluation=_cell(pairing, pairing.evaluation, pairing.pairs.after),
        change=gain_of(pairing, alpha),
        change_from_warm_start=since_warm and gain_of(since_warm, alpha),
    )


def _cell(pairing: Pairing, side: Side, scores: Sequence[float]) -> Cell:
    errors, spent = 0, {name: array("d") for name in Usage.model_fields}
    for each in side.attempts():
        if each.value(pairing.by_reward) is None:
            errors += 1
        elif each.usage:
            for reported, amount in zip(spent.values(), each.usage, strict=True):
                if amount is not None:
                    reported.append(amount)
    return Cell(
        score=fmean(scores) if scores else None,
        interval=score_interval(scores, pairing.by_reward),
        tasks=len(scores),
        errors=errors,
        **{name: fmean(reported) if reported else None for name, reported in spent.items()},
    )
