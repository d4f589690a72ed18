"""The level and the power of the test when the same held-out tasks are evaluated again and again.

Each evaluation, or look, is a chance of a false `improved`, whether it is a later step of one run or a later run. So
the looks at a set of tasks are numbered, and each has a fixed share of 5%. Their sum stays below that however they
depend on each other, as they do through a shared baseline, and whenever one stops.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from runs.evidence.comparison import Earlier
from runs.evidence.sides import Side
from runs.evidence.statistics import ALPHA

PLANNED_LOOKS = 50

POWER = 0.8
# Counts of changed tasks that are rarer than this, at either end, add nothing that shows in the answer.
_TAIL = 1e-9


class Level(NamedTuple):
    alpha: float
    # The look's number, and the other runs behind it. None for evidence from before looks were numbered.
    look: int | None = None
    earlier: Earlier | None = None


def level_of(evaluation: Side, final_step: int | None, earlier: Earlier | None) -> Level:
    """For a run's last evaluation. A final step that was declared has the first of the run's numbers."""
    declared = final_step is not None and evaluation.step == final_step
    if earlier is None:
        return Level(ALPHA if declared else ALPHA / max(len(evaluation.steps), 1))
    look = earlier.looks + (1 if declared else max(looks_taken(evaluation.steps, final_step), 1))
    return Level(level_at(look), look, earlier)


def level_at(look: int) -> float:
    """The two-sided level of the look with this number, from 1. Half of it is the chance of a false `improved`.

    The first look takes half of the 5%, which is all that its 95% interval lets it use. Looks 2 to 50 take 7/8 of the
    other half, and all later ones the last 1/8.
    """
    if look == 1:
        return ALPHA
    if look <= PLANNED_LOOKS:
        return ALPHA / (4 * look)
    return ALPHA * PLANNED_LOOKS / (8 * look * (look - 1))


def looks_taken(steps: Collection[int | None], final_step: int | None) -> int:
    """How many numbers a run uses up by evaluating at these steps. A declared final step has one, reached or not."""
    reserved = final_step is not None and final_step not in steps and any(step is not None for step in steps)
    return len(steps) + reserved


@lru_cache(maxsize=256)
def detectable_effect(tasks: int, changed_share: float, look: int = 1, tests: int = 1) -> float | None:
    """The smallest true gain that is called `improved` at that look with 80% probability, or None if no gain is.

    Each task changes outcome with probability `changed_share`, so no gain can exceed that share. The exact test is
    the stricter half of the verdict rule, and so decides the power.
    """
    import numpy as np
    from scipy.optimize import brentq
    from scipy.stats import binom

    if tasks < 1 or not 0 < changed_share <= 1:
        return None
    fewest, most = binom.interval(1 - _TAIL, tasks, changed_share)
    changed = np.arange(fewest, most + 1)
    weights = binom.pmf(changed, tasks, changed_share)
    # For each number of changed tasks, the most regressions that the test still lets pass.
    tolerated = binom.ppf(level_at(look) / tests / 2, changed, 0.5) - 1

    def spare_power(gain: float) -> float:
        return float(weights @ binom.cdf(tolerated, changed, (1 - gain / changed_share) / 2)) - POWER

    return float(brentq(spare_power, 0, changed_share)) if spare_power(changed_share) >= 0 else None
