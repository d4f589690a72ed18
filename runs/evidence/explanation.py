"""Why the score changed, and the signs that a change is not what it seems."""

from array import array
from collections import Counter
from math import comb, fsum
from statistics import fmean
from typing import get_args

from runs.evidence.comparison import Cause, Comparison, Constant, PassAtK, Share, WarningCode
from runs.evidence.pairing import Pairing
from runs.evidence.tries import Try
from runs.protocol.vocabulary import Outcome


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
        "outputs_unchanged": all(_same_replies(pairing, pair.task_id) for pair in pairing.pairs),
        "reward_rose_without_gain": reward_rose and comparison.verdict != "improved",
    }
    comparison.warning_codes = [code for code, seen in signs.items() if seen]


def _shares(pairing: Pairing) -> list[Share] | None:
    # A pass with no answer shows that the program does not report them, and so none can be called unreadable.
    if pairing.baseline.has_answerless_pass or pairing.evaluation.has_answerless_pass:
        return None
    differences: dict[Cause, array[float]] = {cause: array("d") for cause in get_args(Cause)}
    for pair in pairing.pairs:
        cause = _cause([each for match in pairing.whole_matches(pair.task_id) for each in match.before])
        if cause is None:
            return None
        differences[cause].append(pair.difference)
    total = len(pairing.pairs)
    return [
        Share(baseline=cause, tasks=len(part), difference=fsum(part) / total) for cause, part in differences.items()
    ]


def _cause(tries: list[Try]) -> Cause | None:
    readable = [each.readable for each in tries if each.outcome == Outcome.FAILED]
    if None in readable:
        return None
    if not readable:
        return "right"
    return "wrong" if readable.count(True) > readable.count(False) else "unreadable"


def _best_constant(pairing: Pairing, managed: bool) -> Constant | None:
    counts: Counter[str] = Counter()
    for pair in pairing.pairs:
        tries = pairing.evaluation.tasks[pair.task_id]
        expected = next((each.expected for each in tries if each.expected is not None), None)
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
        before, after = ({each.reply for each in tries} for tries in (match.before, match.after))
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
        matches = pairing.whole_matches(pair.task_id)
        for k, (before, after) in scores.items():
            if all(min(len(match.before), len(match.after)) >= k for match in matches):
                before.append(fmean(_chance(match.before, k) for match in matches))
                after.append(fmean(_chance(match.after, k) for match in matches))
    return [
        PassAtK(k=k, tasks=len(before), baseline=fmean(before), evaluation=fmean(after))
        for k, (before, after) in scores.items()
        if before
    ]


def _chance(tries: list[Try], k: int) -> float:
    """That k of these attempts, drawn without replacement, hold a pass: the unbiased estimate of pass@k."""
    failed = sum(each.outcome == Outcome.FAILED for each in tries)
    return 1 - comb(failed, k) / comb(len(tries), k)
