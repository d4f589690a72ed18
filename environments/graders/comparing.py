"""The parts that only compare text. The offline verifier runs these on a stranger's answers."""

from environments.graders.choice import choice_in
from environments.graders.exact import same_text, text_in
from environments.graders.formulas import formula_in
from environments.graders.grade import GraderFailed
from environments.graders.numeric import numbers_in, same_numbers
from environments.graders.patterns import MAX_PATTERN_CHARACTERS, compiled, first_match
from environments.graders.spec import ChoicePart, ExactPart, MathPart, NumericPart, Part, RegexPart, TextPart
from environments.graders.stated import Mark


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
