"""Compares numbers within a tolerance, converting scales and units."""

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from itertools import cycle, pairwise
from typing import Any

from environments.graders.exact import same_text, text_in
from environments.graders.markup import plain_characters
from environments.graders.quantities import SYMBOLS, Quantity, plain_numbers, quantities_in
from environments.graders.spec import ExactPart, NumericPart
from environments.graders.stated import Mark
from environments.graders.stated_numbers import NumberReader

_BETWEEN_NUMBERS = re.compile(r"(?:[\s,;:.()\[\]$+~≈-]|and)*")


def expected_quantities(expected: str, part: NumericPart) -> list[Quantity]:
    """Empty unless it is only numbers, so that "June 1977" cannot pass for "March 1977"."""
    text = _plain(expected)
    # A task set keeps its answers with a point, even if its file had commas and the replies will.
    found = quantities_in(text, part.decimal_mark if "," in text or text.count(".") > 1 else "point")
    edges = [0, *(edge for quantity in found for edge in (quantity.start, quantity.end)), len(text)]
    gaps = (text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return found if all(_BETWEEN_NUMBERS.fullmatch(gap) for gap in gaps) else []


def as_a_reply(expected: str, part: NumericPart) -> str:
    """The expected answer, with the decimal mark that replies use."""
    if part.decimal_mark == "comma" and "," not in expected and expected.count(".") == 1:
        return re.sub(r"(?<=\d)\.(?=\d)", ",", expected) if expected_quantities(expected, part) else expected
    return expected


def numbers_in(answer: str, expected: str, part: NumericPart, mark: Mark | None = None) -> str | None:
    """The stretch that holds the numbers which the answer gives."""
    if answer == as_a_reply(expected, part):
        return answer
    if not (wanted := expected_quantities(expected, part)):
        return text_in(answer, expected, ExactPart())
    return NumberReader(len(wanted), part.decimal_mark, wanted[-1].is_fraction).read(answer, mark)


def same_numbers(answer: str, expected: str, part: NumericPart) -> bool:
    if answer == as_a_reply(expected, part):
        return True
    if not (wanted := expected_quantities(expected, part)):
        return same_text(answer, expected, ExactPart())
    stretch = numbers_in(answer, expected, part) or ""
    given = quantities_in(stretch, part.decimal_mark)
    if not given or len(given) % len(wanted):
        return False
    if _operators(stretch, given) != _operators(_plain(expected), wanted):
        return False
    # Every alternative must be right, as in "1/2 or 0.5".
    return all(_agrees(*pair, part) for pair in zip(given, cycle(wanted)))


def _plain(text: str) -> str:
    # A unit may stand in brackets, as in "9 (apples)".
    return re.sub(r"(?<=\d )\(([^\W\d]+)\)$", r"\1", plain_numbers(plain_characters(text)))


def _operators(text: str, found: list[Quantity]) -> list[str]:
    """What joins the numbers, so that neither 3:4 nor 3-4 is the list 3, 4."""
    return [sign for one, other in pairwise(found) for sign in re.findall("[-+:×÷/^]", text[one.end : other.start])]


def _agrees(given: Quantity, wanted: Quantity, part: NumericPart) -> bool:
    if wanted.number is None:
        return False
    # "84/2" repeats the question, and does not answer it.
    if given.is_fraction and not wanted.is_fraction and given.number is not None and given.number.denominator == 1:
        return False
    # Through their text, so that a tolerance of 0.1 is a tenth and not the float nearest to it.
    absolute, relative = Fraction(str(part.absolute_tolerance)), Fraction(str(part.relative_tolerance))
    margin = max(absolute, relative * abs(wanted.number))
    return any(abs(reading - wanted.number) <= margin for reading in _readings(given, wanted, part.require_unit))


def _readings(given: Quantity, wanted: Quantity, require_unit: bool) -> Iterator[Fraction]:
    """What the answer can mean, in the scale and unit of the expected one."""
    if given.number is None:
        return
    value = given.number * (given.scale or 1)
    if wanted.unit is None or given.unit == wanted.unit:
        values = [value, value / 100] if given.unit == "%" != wanted.unit else [value]
    elif given.unit:
        values = _converted(value, given.unit, wanted.unit)
    elif require_unit:
        values = []
    else:
        values = [value, value * 100] if wanted.unit == "%" else [value]
    for value in values:
        yield value / (wanted.scale or 1)
        if wanted.scale and not given.scale and not require_unit:
            yield value


def _singular(word: str) -> str:
    return word.lower().removesuffix("s")


def _converted(value: Fraction, unit: str, target: str) -> list[Fraction]:
    ours, theirs = _physical(unit), _physical(target)
    if ours is None or theirs is None:
        return [value] if _singular(unit) == _singular(target) else []
    try:
        # Twelve digits, so that the error of floating point never fails an exact answer.
        return [Fraction(f"{_registry().Quantity(float(value), ours).to(theirs).magnitude:.12g}")]
    except (TypeError, ValueError, ArithmeticError):
        return []


def _physical(word: str) -> Any:
    if word in SYMBOLS:
        return None
    registry = _registry()
    for spelling in (word, word.lower()):
        try:
            return registry.parse_units(spelling)
        except Exception:  # Pint has many ways to say that a word is not a unit.
            continue
    return None


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()
