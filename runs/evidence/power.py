"""How large a gain must be before a comparison on so many tasks is likely to show it."""

from functools import lru_cache

from runs.evidence.looks import level_at

POWER = 0.8
# Counts of changed tasks that are rarer than this, at either end, add nothing that shows in the answer.
_TAIL = 1e-9


@lru_cache(maxsize=256)
def detectable_effect(tasks: int, changed_share: float, look: int = 1) -> float | None:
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
    tolerated = binom.ppf(level_at(look) / 2, changed, 0.5) - 1

    def spare_power(gain: float) -> float:
        return float(weights @ binom.cdf(tolerated, changed, (1 - gain / changed_share) / 2)) - POWER

    return float(brentq(spare_power, 0, changed_share)) if spare_power(changed_share) >= 0 else None
