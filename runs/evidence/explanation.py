"""Why the score changed, and the signs that a change is not what it seems."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import comb, fsum, sqrt
from statistics import fmean
from typing import get_args

from runs.evidence.comparison import Cause, Comparison, Constant, PassAtK, Share, WarningCode
from runs.evidence.pairing import Pairing, change
from runs.evidence.sides import CompactAttempt
from runs.evidence.statistics import t_interval
from runs.protocol.manifest import ResultRow
from runs.protocol.vocabulary import Outcome

# Attempts that name no step are taken in order, so many to a step.
STEPLESS_BATCH = 8
RISE_IN_STANDARD_ERRORS = 2


def explain(comparison: Comparison, pairing: Pairing, reward_rose: bool, managed: bool = False) -> None:
    """Fill in the figures that need no test, and the warnings."""
    if not pairing.pairs:
        return
    if not pairing.by_reward:
        comparison.shares = _shares(pairing)
        comparison.best_constant = _best_constant(pairing, managed)
        comparison.pass_at_k = _pass_at_k(pairing) if pairing.averaged else None
    constant, score = comparison.best_constant, comparison.evaluation_score or 0
    signs: dict[WarningCode, bool] = {
        "no_better_than_constant": constant is not None and score <= constant.score + 1e-9,
        "outputs_unchanged": all(_same_replies(pairing, pair.key) for pair in pairing.pairs),
        "reward_rose_without_gain": reward_rose and comparison.verdict != "improved",
    }
    comparison.warning_codes = [code for code, seen in signs.items() if seen]


def _shares(pairing: Pairing) -> list[Share] | None:
    # A pass with no answer shows that the program does not report them, and so none can be called unreadable.
    if pairing.baseline.has_answerless_pass or pairing.evaluation.has_answerless_pass:
        return None
    differences: dict[Cause, array[float]] = {cause: array("d") for cause in get_args(Cause)}
    for pair in pairing.pairs:
        cause = _cause([each for match in pairing.whole_matches(pair.key) for each in match.before])
        if cause is None:
            return None
        differences[cause].append(pair.difference)
    total = len(pairing.pairs)
    return [
        Share(baseline=cause, tasks=len(part), difference=fsum(part) / total) for cause, part in differences.items()
    ]


def _cause(attempts: list[CompactAttempt]) -> Cause | None:
    readable = [each.readable for each in attempts if each.outcome == Outcome.FAILED]
    if None in readable:
        return None
    if not readable:
        return "right"
    return "wrong" if readable.count(True) > readable.count(False) else "unreadable"


def _best_constant(pairing: Pairing, managed: bool) -> Constant | None:
    counts: Counter[str] = Counter()
    for pair in pairing.pairs:
        attempts = pairing.evaluation.tasks[pair.key]
        expected = next((each.expected for each in attempts if each.expected is not None), None)
        if expected is None:
            return None
        counts[expected] += 1
    # A managed row must have an expected answer, so a task with none has an empty one. A program's may be meant.
    if managed and counts.keys() == {""}:
        return None
    answer = min(counts, key=lambda text: (-counts[text], text))
    return Constant(answer=answer, score=counts[answer] / len(pairing.pairs))


def _same_replies(pairing: Pairing, task_id: str) -> bool:
    for match in pairing.whole_matches(task_id):
        before, after = ({each.reply for each in attempts} for attempts in (match.before, match.after))
        if None in before or before != after:
            return False
    return True


def _pass_at_k(pairing: Pairing) -> list[PassAtK] | None:
    """For powers of two and the usual number of attempts, over the tasks that have at least k on both sides."""
    most = min(pairing.baseline.attempts_per_task(), pairing.evaluation.attempts_per_task())
    if most < 2:
        return None
    scores = {k: (array("d"), array("d")) for k in (*(2**n for n in range(most.bit_length())), most)}
    for pair in pairing.pairs:
        matches = pairing.whole_matches(pair.key)
        for k, (before, after) in scores.items():
            if all(min(len(match.before), len(match.after)) >= k for match in matches):
                before.append(fmean(_pass_chance(match.before, k) for match in matches))
                after.append(fmean(_pass_chance(match.after, k) for match in matches))
    return [
        PassAtK(
            k=k,
            tasks=len(before),
            baseline=fmean(before),
            evaluation=fmean(after),
            interval=t_interval(array("d", map(change, before, after))),
        )
        for k, (before, after) in scores.items()
        if before
    ]


def _pass_chance(attempts: list[CompactAttempt], k: int) -> float:
    """The unbiased estimate of pass@k: the chance of a pass among k attempts drawn without replacement."""
    failed = sum(each.outcome == Outcome.FAILED for each in attempts)
    return 1 - comb(failed, k) / comb(len(attempts), k)


@dataclass(slots=True)
class _Rewards:
    count: int = 0
    total: float = 0
    squares: float = 0


class Training:
    """What a comparison needs from the training attempts, in memory that does not grow with their number."""

    def __init__(self, rows: Iterable[ResultRow], is_held_out: Callable[[ResultRow], bool]) -> None:
        self.leaked: set[str] = set()
        self.attempts = 0
        self.harnesses: set[str | None] = set()
        self._steps: dict[int, _Rewards] = {}
        for row in rows:
            if is_held_out(row):
                self.leaked.add(row.task_id)
            if row.reward is not None and row.outcome not in (None, Outcome.ERROR):
                step = self.attempts // STEPLESS_BATCH if row.step is None else row.step
                rewards = self._steps.setdefault(step, _Rewards())
                rewards.count += 1
                rewards.total += row.reward
                rewards.squares += row.reward**2
            self.attempts += 1
            self.harnesses.add(row.harness)

    def curve(self) -> list[tuple[int, float]]:
        return [(step, rewards.total / rewards.count) for step, rewards in sorted(self._steps.items())]

    def reward_rose(self) -> bool:
        """Whether the last third of the steps paid more than the first third, by more than noise."""
        steps = [rewards for _, rewards in sorted(self._steps.items())]
        if len(steps) < 2:
            return False
        third = max(len(steps) // 3, 1)
        (early, early_variance), (late, late_variance) = _mean(steps[:third]), _mean(steps[-third:])
        return late - early > RISE_IN_STANDARD_ERRORS * sqrt(early_variance + late_variance) + 1e-9


def _mean(steps: list[_Rewards]) -> tuple[float, float]:
    """The mean reward, and the variance of that mean."""
    count = sum(step.count for step in steps)
    mean = fsum(step.total for step in steps) / count
    return mean, max(fsum(step.squares for step in steps) / count - mean**2, 0) / count
