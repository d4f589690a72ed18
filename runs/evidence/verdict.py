"""The verdict rule: interval and test must agree, and still agree when all that is missing goes against them."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import NamedTuple

from runs.evidence.comparison import Comparison, Gain, Verdict
from runs.evidence.pairing import Pairing
from runs.evidence.statistics import ALPHA, Cells, Interval, mcnemar, newcombe, sign_flip, sign_flip_bound, t_interval

_Test = Callable[[Sequence[float]], float]
_VERDICTS: dict[int, Verdict] = {1: "improved", 0: "inconclusive", -1: "regressed"}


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


def gain_of(pairing: Pairing, alpha: float) -> Gain:
    found = decide(pairing, alpha)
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
