"""Grading by comparing text. Nothing here executes a reply, so the offline verifier runs it on any bundle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from environments.graders.choice import choice_in
from environments.graders.distances import is_within, point_in, similarity
from environments.graders.exact import same_text, text_in
from environments.graders.formulas import formula_in
from environments.graders.grade import CUT_OFF, NO_ANSWER, Grade, GraderFailed, Submission
from environments.graders.numeric import expected_quantities, numbers_in, same_numbers
from environments.graders.reading import MAX_ANSWER_CHARACTERS, answer_in
from environments.graders.spec import (
    MAX_PATTERN_CHARACTERS,
    ChoicePart,
    ExactPart,
    FormatPart,
    GraderSpec,
    JsonPart,
    MathPart,
    NumericPart,
    Part,
    PointPart,
    RegexPart,
    TextPart,
    ToolCallPart,
    compiled,
    first_match,
)
from environments.graders.stated import Mark
from environments.graders.stated_numbers import NumberReader
from environments.graders.structured import calls_in, json_in, json_score, same_calls
from runs.protocol.vocabulary import Outcome

# From the answer, the expected answer, and whether the reply was cut off.
Judge = Callable[[str | None, str, bool], Outcome]


def accepted(expected: str, part: Part) -> list[str]:
    """The answers of which any passes."""
    separator = getattr(part, "separator", None)
    return [each.strip() for each in expected.split(separator) if each.strip()] if separator else [expected]


def narrowed(answer: str, expected: str, part: Part, mark: Mark | None = None) -> str | None:
    """As little of the answer as the part needs. `mark` is the one that the answer was taken out of."""
    match part:
        case ChoicePart():
            return choice_in(answer, part.letters, mark)
        case MathPart():
            return formula_in(answer, expected, mark)
        case JsonPart():
            # With a faulty expected answer, the comparison must still be reached, to report it.
            return json_in(answer, expected) or answer
        case ToolCallPart():
            return calls_in(answer)
        case PointPart():
            return point_in(answer)
        case ExactPart() | NumericPart():
            # What is read follows the shape of the expected answer: a word, one number, or a list of them.
            readings = [
                numbers_in(answer, each, part, mark) if isinstance(part, NumericPart) else text_in(answer, each, part)
                for each in accepted(expected, part)
            ]
            right = (each for each in readings[1:] if each and agrees(each, expected, part))
            return next(right, readings[0]) if readings else answer
    return answer


def agrees(answer: str, expected: str, part: TextPart) -> bool:
    match part:
        case ExactPart():
            return any(same_text(answer, each, part) for each in accepted(expected, part))
        case NumericPart():
            return any(same_numbers(answer, each, part) for each in accepted(expected, part))
        case ChoicePart():
            if (letter := choice_in(expected, part.letters)) is None:
                raise GraderFailed(f"The expected answer is not one of the letters {part.letters}.")
            return choice_in(answer, part.letters) == letter
        case RegexPart():
            return _matches(answer, expected, part)
        case JsonPart():
            return json_score(answer, expected, part) == 1
        case ToolCallPart():
            return same_calls(answer, expected, part)
        case PointPart():
            return is_within(answer, expected, part)
    return similarity(answer, expected, part) >= part.pass_at


def _matches(answer: str, expected: str, part: RegexPart) -> bool:
    if part.pattern is None:
        if len(expected) > MAX_PATTERN_CHARACTERS:
            raise GraderFailed(f"The expected answer is a pattern of over {MAX_PATTERN_CHARACTERS:,} characters.")
        try:
            return compiled(expected, part.ignore_case).fullmatch(answer) is not None
        except ValueError as error:
            raise GraderFailed(f"The expected answer {error}.") from None
    found = first_match(part.pattern, answer, part.ignore_case)
    if found is None or not compiled(part.pattern).groups:
        return found is not None
    return same_text(found, expected, ExactPart(ignore_case=part.ignore_case))


@dataclass(frozen=True)
class TextGrader:
    """A grader with no settings. Reading and judging are separate, since evidence may keep only the answer."""

    read: Callable[[str], str | None]
    agrees: Callable[[str, str], bool]
    reads_columns: bool = False

    def judge(self, answer: str | None, expected: str, truncated: bool) -> tuple[Outcome, str]:
        """The outcome, and the reason for it."""
        if truncated:
            return Outcome.FAILED, CUT_OFF
        if answer is None:
            return Outcome.FAILED, NO_ANSWER
        if self.agrees(answer, expected):
            return Outcome.PASSED, "The answer equals the expected one."
        return Outcome.FAILED, "The answer differs from the expected one."

    def grade(self, submission: Submission) -> Grade:
        answer = self.read(submission.reply)
        outcome, reason = self.judge(answer, submission.expected, submission.truncated)
        return Grade(outcome, float(outcome is Outcome.PASSED), answer, reason)

    def grade_group(self, group: Sequence[Submission]) -> list[Grade]:
        return list(map(self.grade, group))

    def right_reply(self, expected: str) -> str:
        return expected


def _last_number(reply: str) -> str | None:
    return NumberReader().read(answer_in(reply, None) or "")


def _same_number(answer: str, expected: str) -> bool:
    return len(expected_quantities(expected, NumericPart())) == 1 and same_numbers(answer, expected, NumericPart())


GRADERS: dict[str, TextGrader] = {"last_number": TextGrader(read=_last_number, agrees=_same_number)}


def saved_judge(settings: object) -> Judge | None:
    """Judges a saved answer again, in bounded time. None unless text comparisons alone decide what passes."""
    if isinstance(settings, dict) and (fixed := GRADERS.get(str(settings.get("kind")))):
        return lambda answer, expected, truncated: fixed.judge(answer, expected, truncated)[0]
    try:
        spec = GraderSpec.model_validate(settings)
    except ValidationError:
        return None
    # A reply of the wrong form was saved with no answer.
    deciding = [part for part in spec.deciding if not isinstance(part, FormatPart)]
    parts = [part for part in deciding if isinstance(part, TextPart)]
    if spec.kind != "composed" or parts != deciding:
        return None

    def judge(answer: str | None, expected: str, truncated: bool) -> Outcome:
        if truncated or answer is None:
            return Outcome.FAILED
        try:
            passed = all(agrees(answer[-MAX_ANSWER_CHARACTERS:], expected, part) for part in parts)
        except GraderFailed:
            return Outcome.ERROR
        return Outcome.PASSED if passed else Outcome.FAILED

    return judge
