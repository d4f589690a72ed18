"""How near a reply is to a text, by edit distance or error rate, and whether its point is within a box."""

import re
import unicodedata

from environments.graders.grade import GraderFailed
from environments.graders.reading import MAX_ANSWER_CHARACTERS
from environments.graders.spec import DistancePart, PointPart

# Not the 2 of point_2d, or the 1 of x1.
_NUMBER = r"(?<![\w.])-?(?:\d{1,9}(?:\.\d{1,20})?|\.\d{1,20})(?!\d|\.\d|d\b)"
_NAMED = {axis: re.compile(rf"""\b{axis}["']? ?[=:] ?["']?({_NUMBER})""", re.IGNORECASE) for axis in "xy"}
_RUN_OF_NUMBERS = re.compile(rf"{_NUMBER}(?:(?:px)?[\s,;]{{1,20}}{_NUMBER})*")


def similarity(answer: str, expected: str, part: DistancePart) -> float:
    """1 less the error, and at least 0."""
    if len(expected) > MAX_ANSWER_CHARACTERS:
        raise GraderFailed(f"The expected text has over {MAX_ANSWER_CHARACTERS:,} characters, the most that are read.")
    answer, expected = _normalised(answer, part), _normalised(expected, part)
    if not expected:
        raise GraderFailed("The expected answer has no text to compare with.")
    # Imported here, because every host and verifier imports this module.
    import jiwer
    from rapidfuzz.distance import Levenshtein

    measure = {"edit_distance": Levenshtein.normalized_distance, "wer": jiwer.wer, "cer": jiwer.cer}[part.kind]
    return max(1 - measure(expected, answer), 0.0)  # type: ignore[operator]


def _normalised(text: str, part: DistancePart) -> str:
    text = unicodedata.normalize("NFC", text.casefold() if part.ignore_case else text)
    if part.ignore_punctuation:
        text = "".join(each for each in text if not unicodedata.category(each).startswith("P"))
    return ("" if part.ignore_spaces else " ").join(text.split())


def point_in(answer: str) -> str | None:
    """The last point that it names, as "x, y". Four numbers together are a box, and no point."""
    named = [[(found.end(), found[1]) for found in pattern.finditer(answer)] for pattern in _NAMED.values()]
    points = [(max(named[0][-1][0], named[1][-1][0]), [named[0][-1][1], named[1][-1][1]])] if all(named) else []
    runs = ((found.end(), re.findall(_NUMBER, found[0])) for found in _RUN_OF_NUMBERS.finditer(answer))
    points += [run for run in runs if len(run[1]) > 1]
    numbers = max(points)[1] if points else []
    return ", ".join(numbers) if len(numbers) == 2 else None


def box_of(expected: str, part: PointPart) -> tuple[float, float, float, float]:
    """Left, top, right and bottom."""
    numbers = [float(each) for each in re.findall(_NUMBER, expected)]
    if len(numbers) != 4:
        raise GraderFailed("The expected answer is not a box of four numbers.")
    left, top, right, bottom = numbers
    if part.box == "size":
        right, bottom = left + right, top + bottom
    if right < left or bottom < top:
        raise GraderFailed("The expected box ends before it begins. Its last two numbers may be a width and a height.")
    return left, top, right, bottom


def is_within(answer: str, expected: str, part: PointPart) -> bool:
    left, top, right, bottom = box_of(expected, part)
    if (point := point_in(answer)) is None:
        return False
    x, y = (float(each) / part.scale for each in point.split(", "))
    return left <= x <= right and top <= y <= bottom


def centre_of(expected: str, part: PointPart) -> str:
    try:
        left, top, right, bottom = box_of(expected, part)
    except GraderFailed:
        # Trying it as a reply shows the author what is wrong with it.
        return expected
    return "({:g}, {:g})".format(
        *(round((low + high) / 2 * part.scale, 4) for low, high in ((left, right), (top, bottom)))
    )
