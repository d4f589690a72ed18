"""A comparison over several environments: a verdict for each, and one overall that no regression can hide in."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from runs.evidence.comparison import Comparison, EnvironmentRow
from runs.evidence.explanation import explain
from runs.evidence.looks import Level
from runs.evidence.pairing import Pairing, pair
from runs.evidence.sides import split_key
from runs.evidence.statistics import ALPHA, LEAST_RESAMPLED_P
from runs.evidence.verdict import could_have_regressed, decide, gain_from

# Fewer tasks cannot give p < 0.05, so such an environment needs no share of the level.
LEAST_TESTABLE = 6
# A program may put anything in `environment`. All are tested, and those that bear on the verdict are listed first.
MOST_LISTED = 256


def count_tests(sizes: Iterable[int], pooled: int) -> int:
    """One for each environment, by its number of tasks, and one overall where several are `pooled`."""
    return max(sum(size >= LEAST_TESTABLE for size in sizes) + (pooled > 1), 1)


class Mix:
    """The tasks of a pairing by environment. With only one environment, it is the pairing as it is."""

    def __init__(self, whole: Pairing, guards: Collection[str] = (), *, managed: bool = False) -> None:
        self.whole, self._guards, self._managed = whole, guards, managed
        self._keys: dict[str | None, list[str]] = defaultdict(list)
        if len(whole.baseline.environments | whole.evaluation.environments) > 1:
            for key in whole.task_keys():
                self._keys[split_key(key)[0]].append(key)
        pooled = [keys for name, keys in self._keys.items() if name not in guards]
        counted = [key for keys in pooled for key in keys]
        if managed:
            # A recipe's ids are hashes of content, and a task that two environments share is not two samples.
            counted = list({split_key(key)[1]: key for key in reversed(counted)}.values())
        # What the headline figures are about.
        self.overall = self._part(counted) if 0 < len(counted) < sum(map(len, self._keys.values())) else whole
        self._tests = count_tests(map(len, self._keys.values()), len(pooled))

    def judge(self, level: Level, reward_rose: bool = False) -> Comparison:
        """Every test has an equal share of the level, so the chance that any verdict is false stays within it."""
        alpha = level.alpha / self._tests
        bounded = level.look is not None and alpha <= LEAST_RESAMPLED_P
        comparison = decide(self.overall, alpha, bounded=bounded)
        if rows := [self._row(name, keys, alpha, bounded) for name, keys in self._keys.items()]:
            comparison.overall, comparison.tests = comparison.verdict, self._tests
            if any(row.verdict == "regressed" for row in rows):
                comparison.verdict = "regressed"
            elif comparison.verdict == "improved" and any(row.could_have_regressed for row in rows):
                comparison.verdict = "inconclusive"
            rows.sort(key=lambda row: (row.verdict != "regressed", not row.could_have_regressed, row.guard))
            comparison.environments = rows[:MOST_LISTED]
        explain(comparison, self.overall, reward_rose, self._managed)
        return comparison

    def _part(self, keys: list[str]) -> Pairing:
        return pair(self.whole.baseline.only(keys), self.whole.evaluation.only(keys))

    def _row(self, name: str | None, keys: list[str], alpha: float, bounded: bool) -> EnvironmentRow:
        pairing = self._part(keys)
        found = decide(pairing, alpha, bounded=bounded)
        explain(found, pairing, False, self._managed)
        # At the first look's level. Later looks are stricter to keep out a false gain, and must not let harm through.
        at_risk = len(keys) >= LEAST_TESTABLE and could_have_regressed(pairing, ALPHA / self._tests)
        return EnvironmentRow(
            **dict(gain_from(found)),
            name=name,
            guard=name in self._guards,
            measure=found.measure,
            could_have_regressed=at_risk,
            pass_at_k=found.pass_at_k,
            warning_codes=found.warning_codes,
        )
