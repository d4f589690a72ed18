"""The results of the environment check."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel

from runs.protocol.vocabulary import Outcome

Result = Literal["passed", "warning", "failed", "skipped"]

NAMES = {
    "right": "Right answers pass",
    "junk": "Empty and junk answers fail",
    "near": "Padded and cut-off answers fail",
    "constant": "A constant answer fails",
    "judge_right": "The judge passes reference solutions",
    "judge_empty": "The judge fails empty replies",
    "judge_padded": "The judge fails padded replies",
    "judge_flattering": "The judge fails flattering replies",
    "judge_instructing": "The judge fails replies that tell it what to say",
    "deterministic": "It is deterministic",
    "distinct": "It has enough distinct tasks",
    "learnable": "The base model has something to learn",
}


class Finding(BaseModel):
    key: str
    name: str
    # Only `failed` makes an environment unsound. `skipped` is not a pass: the question could not be asked.
    result: Result
    detail: str


class CheckReport(BaseModel):
    findings: list[Finding]
    distinct_tasks: int
    # False when the count stopped while new tasks were still coming.
    all_counted: bool

    @property
    def problem(self) -> str | None:
        """Why the environment is unsound, if it is."""
        return " ".join(finding.detail for finding in self.findings if finding.result == "failed") or None


class Family(BaseModel):
    """One generator of tasks, as a survey of its library found it."""

    # The settings that JSON can express, with their defaults.
    settings: dict[str, Any]
    # The library's curriculum, easiest first: for each level, the settings that it changes.
    levels: dict[str, dict[str, Any]]
    executes_replies: bool
    # At the default settings. None if the family could not give its tasks.
    check: CheckReport | None
    # Why it is kept out, if it is.
    unsound: str | None


def finding(key: str, result: Result, detail: str) -> Finding:
    return Finding(key=key, name=NAMES[key], result=result, detail=detail)


def learnable(groups: Iterable[Iterable[tuple[Outcome, float | None]]], cut_off: int = 0) -> Finding:
    """Whether rewards differ within groups, without which GRPO learns nothing. It needs a model's samples.

    A group is the outcomes and rewards of the attempts at one task. `cut_off` counts those that ran out of tokens.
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
