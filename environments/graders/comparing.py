"""The parts that only compare text. The offline verifier runs these on a stranger's answers."""

from environments.graders.choice import choice_in
from environments.graders.exact import same_text
from environments.graders.grade import GraderFailed
from environments.graders.numeric import numbers_in, same_numbers
from environments.graders.patterns import MAX_PATTERN_CHARACTERS, compiled, first_match
from environments.graders.spec import ChoicePart, ExactPart, NumericPart, Part, RegexPart, TextPart


def narrowed(answer: str, expected: str, part: Part) -> str | None:
    """As little of the answer as the part needs."""
    match part:
        case NumericPart():
            return numbers_in(answer, expected, part)
        case ChoicePart():
            return choice_in(answer, part.letters)
    return answer


def agrees(answer: str, expected: str, part: TextPart) -> bool:
    match part:
        case ExactPart():
            return same_text(answer, expected, part)
        case NumericPart():
            return same_numbers(answer, expected, part)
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
