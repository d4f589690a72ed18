"""The part of the check that needs a model, so only a qualification can make it."""

from collections.abc import Iterable

from environments.check.findings import Finding, finding
from runs.protocol.vocabulary import Outcome


def learnable(groups: Iterable[Iterable[tuple[Outcome, float | None]]], cut_off: int = 0) -> Finding:
    """A group is the outcomes and rewards of the sampled attempts at one task. GRPO learns only where they differ.

    `cut_off` is how many of the attempts ran out of tokens.
    """
    judged = [kept for group in groups if (kept := [each for each in group if each[0] is not Outcome.ERROR])]
    outcomes = [outcome for group in judged for outcome, _ in group]
    if not outcomes:
        return finding("learnable", "skipped", "No sampled attempt was judged.")
    passed, contrasting = outcomes.count(Outcome.PASSED), sum(len({r for _, r in group}) > 1 for group in judged)
    detail = f"{passed:,} of {len(outcomes):,} sampled attempts passed, and rewards differed in {contrasting:,} of "
    detail += f"{len(judged):,} groups."
    if passed == len(outcomes):
        return finding("learnable", "warning", f"{detail} No pass rate can rise from here: choose harder tasks.")
    if not contrasting:
        advice = "Try easier tasks, more samples, or a warm start."
        if cut_off and 2 * cut_off >= len(outcomes) - passed:
            advice = f"{cut_off:,} were cut off, so allow longer replies."
        return finding("learnable", "warning", f"{detail} {advice}")
    if not passed and Outcome.FAILED in outcomes:
        return finding("learnable", "warning", f"{detail} Training can follow the reward, but may never reach a pass.")
    return finding("learnable", "passed", detail)
