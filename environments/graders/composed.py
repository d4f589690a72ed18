"""Several parts as one grader: the reward is their weighted sum, and a pass needs every part that decides."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from environments.graders.comparing import accepted, agrees, narrowed
from environments.graders.description import demand
from environments.graders.executing import Executor
from environments.graders.formulas import formula_in, same_formula
from environments.graders.grade import CUT_OFF, NO_ANSWER, Grade, GraderFailed, Submission
from environments.graders.numeric import as_a_reply
from environments.graders.reading import MARKS, answer_in, has_form, placed
from environments.graders.spec import (
    ANSWER_MARK,
    FormatPart,
    GraderSpec,
    MathPart,
    NumericPart,
    Part,
    PythonPart,
    RegexPart,
)
from runs.protocol.limits import MAX_GRADING_CHARACTERS
from runs.protocol.text import storable_text
from runs.protocol.vocabulary import Outcome


@dataclass(frozen=True)
class _Score:
    part: Part
    value: float
    met: bool


class Composed:
    def __init__(self, spec: GraderSpec, files: Path) -> None:
        self._spec = spec
        self._readers = [part for part in spec.deciding if not isinstance(part, FormatPart)]
        self._mark = MARKS.get(spec.answer.place) if spec.answer else None
        self._executor = Executor(files)

    def grade(self, submission: Submission) -> Grade:
        # As the evidence will hold them, so that grading again meets the very same text.
        expected = storable_text(submission.expected)[:MAX_GRADING_CHARACTERS]
        submission = replace(submission, reply=storable_text(submission.reply), expected=expected)
        found = answer_in(submission.reply, self._spec.answer)
        answer = found and self._narrowed(found, expected)
        if submission.truncated:
            return Grade(Outcome.FAILED, 0.0, answer, CUT_OFF)
        try:
            scores = self._scores(submission, found, answer)
        except GraderFailed as failure:
            return Grade(Outcome.ERROR, None, answer, str(failure))
        return _grade(scores, answer)

    def right_reply(self, expected: str) -> str:
        if self._spec.example:
            return self._spec.example.replace(ANSWER_MARK, expected)
        if any(_is_only_a_pattern(expected, part) for part in self._spec.deciding):
            return ""
        where = self._spec.answer
        for part in self._spec.deciding:
            expected = next(iter(accepted(expected, part)), expected)
            expected = as_a_reply(expected, part) if isinstance(part, NumericPart) else expected
        reply = placed(expected, where)
        tags = next((part.tags for part in self._spec.parts if isinstance(part, FormatPart) and part.tags), None)
        if not tags:
            return reply
        holder, inside = (where.text, expected) if where and where.text in tags else (tags[-1], reply)
        return "\n".join(f"<{tag}>{inside if tag == holder else ''}</{tag}>" for tag in tags)

    def _narrowed(self, found: str, expected: str) -> str | None:
        return narrowed(found, expected, self._readers[0], self._mark) if len(self._readers) == 1 else found

    def _scores(self, submission: Submission, found: str | None, answer: str | None) -> list[_Score]:
        """Gates come first, so that one can keep a function from a reply that it could not handle."""
        scores = []
        for part in sorted(self._spec.parts, key=lambda part: part.role != "gate"):
            reads_all = part.role == "shaping" or isinstance(part, FormatPart)
            scores.append(self._score(part, submission, found if reads_all else answer))
            if part.role == "gate" and not scores[-1].met:
                break
        return scores

    def _score(self, part: Part, submission: Submission, answer: str | None) -> _Score:
        if isinstance(part, PythonPart):
            value = self._executor.score(part, submission)
            return _Score(part, value, value >= part.pass_at)
        if answer is None:
            met = False
        elif isinstance(part, FormatPart):
            met = has_form(submission.reply, part)
        elif isinstance(part, MathPart):
            # Where it decides alone, the formula has been read already.
            formula = answer if self._readers == [part] else formula_in(answer, submission.expected, self._mark)
            right = accepted(submission.expected, part)
            met = any(same_formula(formula, each, self._executor.equivalent) for each in right) if formula else False
        else:
            met = agrees(answer, submission.expected, part)
        return _Score(part, float(met), met)


def _grade(scores: list[_Score], answer: str | None) -> Grade:
    unmet = [score.part for score in scores if score.part.role != "shaping" and not score.met]
    gated = any(part.role == "gate" for part in unmet)
    reward = 0.0 if gated else sum(score.part.weight * score.value for score in scores)
    if not math.isfinite(reward):
        return Grade(Outcome.ERROR, None, answer, "The weighted sum of the scores is too large for a number.")
    if answer is None:
        reason = NO_ANSWER
    elif unmet:
        reason = f"A reply passes only if it {' and '.join(map(demand, unmet))}."
    else:
        reason = f"The reply {' and '.join(demand(score.part) for score in scores if score.part.role != 'shaping')}."
    if len(scores) > 1 or isinstance(scores[0].part, PythonPart):
        reason += f" Scores: {', '.join(f'{_name(score.part)} {score.value:g}' for score in scores)}."
    outcome = Outcome.FAILED if unmet or answer is None else Outcome.PASSED
    # Evidence may not keep the reply, so the only record of a wrong form is that no answer was read.
    return Grade(outcome, reward, None if any(isinstance(part, FormatPart) for part in unmet) else answer, reason)


def _is_only_a_pattern(expected: str, part: Part) -> bool:
    try:
        return isinstance(part, RegexPart) and part.pattern is None and not agrees(expected, expected, part)
    except GraderFailed:
        # Trying it as a reply shows the author what is wrong with it.
        return False


def _name(part: Part) -> str:
    return part.function if isinstance(part, PythonPart) else part.kind
