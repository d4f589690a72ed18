"""Compares numbers within a tolerance, converting scales and units."""

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from itertools import cycle
from typing import Any

from environments.graders.exact import same_text
from environments.graders.markup import without_markup
from environments.graders.quantities import SYMBOLS, Quantity, quantities_in
from environments.graders.spec import ExactPart, NumericPart
from environments.graders.stated import stated_in

_BETWEEN_NUMBERS = re.compile(r"(?:[\s,;:.()\[\]$+~≈-]|and)*")


def expected_quantities(expected: str, part: NumericPart) -> list[Quantity]:
    """Empty unless it is only numbers, so that "June 1977" cannot pass for "March 1977"."""
    text = without_markup(expected)
    found = quantities_in(text, part.decimal_mark)
    edges = [0, *(edge for quantity in found for edge in (quantity.start, quantity.end)), len(text)]
    gaps = (text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return found if all(_BETWEEN_NUMBERS.fullmatch(gap) for gap in gaps) else []


def numbers_in(answer: str, expected: str, part: NumericPart) -> str | None:
    """The stretch that holds the numbers which the answer gives."""
    if answer == expected or not (count := len(expected_quantities(expected, part))):
        return answer
    # Only here may the reading grow stricter. Sealed evidence is judged again by `same_numbers`, and must still agree.
    return stated_in(answer, count, part.decimal_mark, strict=True)[0] or None


def same_numbers(answer: str, expected: str, part: NumericPart) -> bool:
    if answer == expected or not (wanted := expected_quantities(expected, part)):
        return same_text(answer, expected, ExactPart())
    _, given = stated_in(answer, len(wanted), part.decimal_mark)
    # Every alternative must be right, as in "1/2 or 0.5".
    is_whole = bool(given) and len(given) % len(wanted) == 0
    return is_whole and all(_agrees(*pair, part) for pair in zip(given, cycle(wanted)))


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
