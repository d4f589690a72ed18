"""The tests and intervals behind a verdict. SciPy is imported on first use, because that takes about a second."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist, fmean, stdev
from typing import Any

ALPHA = 0.05
# The bundle format fixes these, so that any verifier gets the same p-value.
SIGN_FLIP_SEED = b"heldout sign-flip 1"
RESAMPLES = 9999
LEAST_RESAMPLED_P = 1 / (RESAMPLES + 1)
MOST_ENUMERATED = 13
TIE_TOLERANCE = 1e-9
_SIGNS_AT_ONCE = 2**20

Interval = tuple[float, float]


@dataclass(frozen=True)
class Cells:
    both_passed: int
    fixed: int
    regressed: int
    both_failed: int

    @property
    def pairs(self) -> int:
        return self.both_passed + self.fixed + self.regressed + self.both_failed

    @property
    def difference(self) -> float:
        return (self.fixed - self.regressed) / self.pairs


@lru_cache(maxsize=4096)
def wilson(passed: int, graded: int) -> Interval:
    z = NormalDist().inv_cdf(1 - ALPHA / 2)
    middle, reach = passed + z**2 / 2, z * math.sqrt(passed * (graded - passed) / graded + z**2 / 4)
    low, high = (middle - reach) / (graded + z**2), (middle + reach) / (graded + z**2)
    return 0.0 if passed == 0 else low, 1.0 if passed == graded else high


@lru_cache(maxsize=4096)
def mcnemar(fixed: int, regressed: int) -> float:
    """The exact two-sided p-value."""
    # `scipy.stats` takes seconds to import, which every run would wait for before its verdict.
    from scipy.special import betainc

    fewer, more = sorted((fixed, regressed))
    return 1.0 if more - fewer <= 1 else 2 * float(betainc(more, fewer + 1, 0.5))


def newcombe(cells: Cells) -> Interval:
    """Newcombe's method 10 for the difference of paired proportions."""
    pairs, phi = cells.pairs, _phi(cells)
    before, after = cells.both_passed + cells.regressed, cells.both_passed + cells.fixed
    (before_low, before_high), (after_low, after_high) = wilson(before, pairs), wilson(after, pairs)

    def reach(one: float, other: float) -> float:
        return math.sqrt(max(one**2 - 2 * phi * one * other + other**2, 0))

    return (
        cells.difference - reach(after / pairs - after_low, before_high - before / pairs),
        cells.difference + reach(after_high - after / pairs, before / pairs - before_low),
    )


def _phi(cells: Cells) -> float:
    before, after = cells.both_passed + cells.regressed, cells.both_passed + cells.fixed
    margins = before * (cells.pairs - before) * after * (cells.pairs - after)
    numerator: float = cells.both_passed * cells.both_failed - cells.fixed * cells.regressed
    if numerator > 0:
        numerator = max(numerator - cells.pairs / 2, 0)
    return numerator / math.sqrt(margins) if margins else 0.0


def t_interval(values: Sequence[float]) -> Interval | None:
    """For the mean. One value has no spread, and so no interval."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    quantile = float(stdtrit(len(values) - 1, 1 - ALPHA / 2))
    mean, reach = fmean(values), quantile * stdev(values) / math.sqrt(len(values))
    return mean - reach, mean + reach


def score_interval(scores: Sequence[float], by_reward: bool) -> Interval | None:
    """For the mean of the tasks' scores.

    Of a pass rate it is Wilson's, which errs on the wide side where a task's score is a mean of several attempts.
    """
    if by_reward or not scores:
        return t_interval(scores)
    passed = round(math.fsum(scores), 9)
    return wilson(math.floor(passed), len(scores))[0], wilson(math.ceil(passed), len(scores))[1]


def sign_flip(differences: Sequence[float]) -> float:
    """The two-sided p-value. Not SciPy's `permutation_test`, whose random draws another verifier could not repeat."""
    import numpy as np

    changed = np.fromiter(filter(None, differences), float)
    if not len(changed):
        return 1.0
    total = changed.sum()
    extreme = abs(total) - TIE_TOLERANCE * np.abs(changed).sum()
    exact = len(changed) <= MOST_ENUMERATED
    blocks = [_every_flip(len(changed))] if exact else _drawn_flips(len(changed))
    count = sum(int((np.abs(total - 2 * (flips @ changed)) >= extreme).sum()) for flips in blocks)
    return count / 2 ** len(changed) if exact else (count + 1) / (RESAMPLES + 1)


def sign_flip_bound(differences: Sequence[float]) -> float:
    """Hoeffding's upper bound on the exact p-value, for a level that is finer than resampling can tell."""
    squares = math.fsum(difference**2 for difference in differences)
    return min(2 * math.exp(-(math.fsum(differences) ** 2) / (2 * squares)), 1.0) if squares else 1.0


def _every_flip(size: int) -> Any:
    import numpy as np

    return (np.arange(2**size)[:, None] >> np.arange(size)) & 1


def _drawn_flips(size: int) -> Iterator[Any]:
    import numpy as np

    width, rows = math.ceil(size / 8), max(_SIGNS_AT_ONCE // size, 1)
    for first in range(0, RESAMPLES, rows):
        drawn = _drawn_bytes(range(first, min(first + rows, RESAMPLES)), width)
        yield np.unpackbits(np.frombuffer(drawn, np.uint8).reshape(-1, width), axis=1, count=size)


@lru_cache(maxsize=16)
def _drawn_bytes(resamples: range, width: int) -> bytes:
    return b"".join(hashlib.shake_256(SIGN_FLIP_SEED + each.to_bytes(4)).digest(width) for each in resamples)
