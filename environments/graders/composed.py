"""A grader made of parts. The reward is their weighted sum, and a pass needs every part that is not shaping."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from environments.graders.comparing import GRADERS, accepted, agrees, narrowed
from environments.graders.distances import centre_of, similarity
from environments.graders.executing import LOAD_SECONDS, MATH_SECONDS, Executor, Score
from environments.graders.formulas import formula_in, same_formula
from environments.graders.grade import CUT_OFF, NO_ANSWER, Grade, Grader, GraderFailed, Submission, numbered
from environments.graders.numeric import as_a_reply
from environments.graders.reading import MARKS, answer_in, has_form, placed, without_thinking
from environments.graders.spec import (
    ANSWER_MARK,
    DistancePart,
    FormatPart,
    GraderSpec,
    JsonPart,
    JudgePart,
    MathPart,
    NumericPart,
    Part,
    PointPart,
    PythonPart,
    RegexPart,
    TestsPart,
    requirement,
)
from environments.graders.structured import json_score
from environments.graders.testing import WALL_CLOCK_FACTOR, first_failure
from runs.protocol.media import text_in
from runs.protocol.text import MAX_GRADING_CHARACTERS, storable_text
from runs.protocol.vocabulary import Outcome

GRADER_INPUT = "grader"

# Graders share their processes, since Math-Verify takes seconds to start.
_executor = cache(Executor)


@dataclass(frozen=True)
class _Score:
    part: Part
    value: float
    met: bool


@dataclass
class _Attempt:
    submission: Submission
    # What is in the answer's place, and the part of that which is compared.
    found: str | None
    answer: str | None
    scores: list[_Score] = field(default_factory=list)
    failure: GraderFailed | None = None
    failed_test: str | None = None

    @property
    def is_open(self) -> bool:
        return not self.failure and all(score.met for score in self.scores if score.part.role == "gate")

    def add(self, part: Part, value: Score) -> None:
        if isinstance(value, GraderFailed):
            self.failure = value
        else:
            self.scores.append(
                _Score(part, value, value >= (part.pass_at if isinstance(part, PythonPart | DistancePart) else 1))
            )

    def grade(self) -> Grade:
        if self.submission.truncated:
            # It earns nothing. It keeps a function's penalty, or running on would be a way to escape that.
            earned = None if self.failure else _grade(self.scores, self.answer).reward
            return Grade(Outcome.FAILED, min(earned or 0.0, 0.0), self.answer, CUT_OFF, final=True)
        if self.failure:
            return Grade(Outcome.ERROR, None, self.answer, str(self.failure))
        grade = _grade(self.scores, self.answer)
        note = f" {self.failed_test}" if self.failed_test else self._note_on_types()
        return replace(grade, reason=grade.reason + note) if grade.outcome is Outcome.FAILED else grade

    def _note_on_types(self) -> str:
        """For the likeliest cause when a function fails the very answer: it compares text with a number."""
        typed, expected = self.submission.columns.get("answer"), self.submission.expected
        refused = any(
            isinstance(score.part, PythonPart) and score.part.role != "shaping" and not score.met
            for score in self.scores
        )
        if refused and isinstance(typed, int | float) and self.answer == expected:
            return " A function is given this task's answer with the type that its file had. As text it is `expected`."
        return ""


class Composed:
    def __init__(self, spec: GraderSpec, executor: Executor) -> None:
        self._spec = spec
        self._readers = [part for part in spec.deciding if not isinstance(part, FormatPart | JudgePart)]
        self._mark = MARKS.get(spec.answer.place) if spec.answer else None
        self._executor = executor
        self.reads_columns = bool(spec.files)

    def grade(self, submission: Submission) -> Grade:
        return self.grade_group([submission])[0]

    def grade_group(self, group: Sequence[Submission]) -> list[Grade]:
        """Gates come first, so that one can keep a function from a reply that it could not handle."""
        attempts = list(map(self._read, group))
        # `Judge` adds the others, outside the sandbox.
        own = [part for part in self._spec.parts if not isinstance(part, JudgePart)]
        for part in sorted(own, key=lambda part: part.role != "gate"):
            going = [attempt for attempt in attempts if attempt.is_open]
            if isinstance(part, PythonPart) and going:
                values = self._executor.scores(part, [attempt.submission for attempt in going])
            else:
                values = [self._checked(part, attempt) for attempt in going]
            for attempt, value in zip(going, values, strict=True):
                attempt.add(part, value)
        return [replace(attempt.grade(), parts=self._scores_by_name(attempt)) for attempt in attempts]

    def _scores_by_name(self, attempt: _Attempt) -> dict[str, float]:
        if len(self._spec.parts) == 1:
            return {}
        names = dict(zip(map(id, self._spec.parts), numbered(list(map(_name, self._spec.parts))), strict=True))
        return {names[id(score.part)]: score.value for score in attempt.scores}

    def right_reply(self, expected: str) -> str:
        if self._spec.example:
            return self._spec.example.replace(ANSWER_MARK, expected)
        if any(isinstance(part, TestsPart) or _is_only_a_pattern(expected, part) for part in self._spec.deciding):
            return ""
        where = self._spec.answer
        for part in self._spec.deciding:
            expected = next(iter(accepted(expected, part)), expected)
            expected = as_a_reply(expected, part) if isinstance(part, NumericPart) else expected
            expected = centre_of(expected, part) if isinstance(part, PointPart) else expected
        reply = placed(expected, where)
        tags = next((part.tags for part in self._spec.parts if isinstance(part, FormatPart) and part.tags), None)
        if not tags:
            return reply
        holder, inside = (where.text, expected) if where and where.text in tags else (tags[-1], reply)
        return "\n".join(f"<{tag}>{inside if tag == holder else ''}</{tag}>" for tag in tags)

    def _narrowed(self, found: str, expected: str) -> str | None:
        return narrowed(found, expected, self._readers[0], self._mark) if len(self._readers) == 1 else found

    def _read(self, submission: Submission) -> _Attempt:
        # As the evidence will hold them, so that grading again meets the very same text.
        expected = storable_text(submission.expected)[:MAX_GRADING_CHARACTERS]
        submission = replace(submission, reply=storable_text(submission.reply), expected=expected)
        found = answer_in(submission.reply, self._spec.answer)
        return _Attempt(submission, found, found and self._narrowed(found, expected))

    def _checked(self, part: Part, attempt: _Attempt) -> Score:
        reads_all = part.role == "shaping" or isinstance(part, FormatPart)
        submission, answer = attempt.submission, attempt.found if reads_all else attempt.answer
        if answer is None or submission.truncated:
            return 0.0
        try:
            if isinstance(part, TestsPart):
                # The answer that is kept may be only the end of a long program.
                code = answer if self._spec.answer else without_thinking(submission.reply)
                prompt = text_in(submission.messages[-1]["content"]) if submission.messages else ""
                attempt.failed_test = first_failure(code, prompt, submission.expected, part)
                return float(attempt.failed_test is None)
            if isinstance(part, JsonPart):
                return json_score(answer, submission.expected, part)
            if isinstance(part, DistancePart):
                return similarity(answer, submission.expected, part)
            return float(self._is_met(part, submission, answer))
        except GraderFailed as failure:
            return failure

    def _is_met(self, part: Part, submission: Submission, answer: str) -> bool:
        if isinstance(part, PythonPart | JudgePart | TestsPart):
            return False
        if isinstance(part, FormatPart):
            return has_form(submission.reply, part)
        if isinstance(part, MathPart):
            # Where it decides alone, the formula has been read already.
            formula = answer if self._readers == [part] else formula_in(answer, submission.expected, self._mark)
            right = accepted(submission.expected, part)
            return any(same_formula(formula, each, self._executor.equivalent) for each in right) if formula else False
        return agrees(answer, submission.expected, part)


def _grade(scores: list[_Score], answer: str | None) -> Grade:
    unmet = [score.part for score in scores if score.part.role != "shaping" and not score.met]
    gated = any(part.role == "gate" for part in unmet)
    reward = 0.0 if gated else sum(score.part.weight * score.value for score in scores)
    if not math.isfinite(reward):
        return Grade(Outcome.ERROR, None, answer, "The weighted sum of the scores is too large for a number.")
    if answer is None:
        reason = NO_ANSWER
    elif unmet:
        reason = f"A reply passes only if it {' and '.join(map(requirement, unmet))}."
    else:
        met = " and ".join(requirement(score.part) for score in scores if score.part.role != "shaping")
        reason = met and f"The reply {met}."
    if len(scores) > 1 or any(
        isinstance(score.part, PythonPart | DistancePart) or score.part.role == "shaping" for score in scores
    ):
        reason += f" Scores: {', '.join(f'{_name(score.part)} {score.value:g}' for score in scores)}."
    outcome = Outcome.FAILED if unmet or answer is None else Outcome.PASSED
    # Evidence may not keep the reply, so the only record of a wrong form is that no answer was read.
    read = None if any(isinstance(part, FormatPart) for part in unmet) else answer
    return Grade(outcome, reward, read, reason.strip(), final=gated or answer is None)


def _is_only_a_pattern(expected: str, part: Part) -> bool:
    try:
        return isinstance(part, RegexPart) and part.pattern is None and not agrees(expected, expected, part)
    except GraderFailed:
        # Trying it as a reply shows the author what is wrong with it.
        return False


def _name(part: Part) -> str:
    return part.function if isinstance(part, PythonPart) else part.kind


def open_grader(spec: GraderSpec, system_prompt: str = "", host_has_network: bool = False) -> Grader | None:
    """None when the environment judges by itself."""
    if spec.kind == "composed":
        files = Path(os.environ.get("HELDOUT_INPUTS", ""), GRADER_INPUT)
        return Composed(spec, _executor(files, system_prompt, host_has_network))
    return GRADERS.get(spec.kind)


def most_seconds(spec: GraderSpec) -> float:
    """The longest that the parts which run code may take over one attempt, with their loading."""
    limits = [part.timeout_seconds for part in spec.parts if isinstance(part, PythonPart)]
    limits += [MATH_SECONDS for part in spec.parts if isinstance(part, MathPart)]
    limits += [WALL_CLOCK_FACTOR * (part.timeout_seconds + 1) for part in spec.parts if isinstance(part, TestsPart)]
    return sum(LOAD_SECONDS + limit for limit in limits)
