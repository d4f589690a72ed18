"""Mathematical equivalence, as a reward function. SymPy evaluates what it parses, so only `caller` loads this."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import And, Eq, Expr, FiniteSet, Interval, MatrixBase, Rational, Rel, Tuple, UnevaluatedExpr, Union

# Its own timeouts cannot interrupt a long multiplication. They are off, which it would warn of.
logging.getLogger("math_verify").setLevel(logging.ERROR)
# Left to itself it drops any closing words as a unit, "million" among them.
_WHOLE_FORMULA = LatexExtractionConfig(
    boxed_match_priority=0,
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False),
)
# A decimal may be rounded to six places, but that must leave it this near.
RELATIVE_TOLERANCE = 1e-4


def equivalent(answer: list[str], expected: list[str]) -> list[bool]:
    """Both are formulas in LaTeX, with no delimiters."""
    gold, given = _parsed(expected[0]), _parsed(answer[0])
    if not gold:
        raise ValueError("the expected answer is not mathematics that math-verify can read")
    return [bool(given) and not _differ(gold[0], given[0]) and verify(gold, given, timeout_seconds=None)]


def _parsed(formula: str) -> list[Any]:
    """Only its first reading. The others are of some part of the text."""
    return parse(f"\\boxed{{{formula}}}", [_WHOLE_FORMULA], extraction_mode="first_match", parsing_timeout=None)


def _differ(gold: Any, given: Any) -> bool:
    """Whether their values show that the two are not the same.

    To Math-Verify all very small values are equal, and so are all equations that have no real solution.
    """
    if isinstance(gold, Rel) and isinstance(given, Rel) and gold.lhs != given.lhs and gold.free_symbols:
        measure = _shape
    elif isinstance(gold, Rel) == isinstance(given, Rel) or _is_assignment(gold) or _is_assignment(given):
        measure = _values
    else:
        return False
    try:
        ours, theirs = (sorted(measure(each), key=_order) for each in (gold, given))
        return len(ours) == len(theirs) and any(
            abs(one - other) > RELATIVE_TOLERANCE * max(abs(one), abs(other))
            for one, other in zip(ours, theirs, strict=True)
        )
    except Exception:  # SymPy has many ways to say that something has no value.
        # An equation that it cannot evaluate, it cannot solve either.
        return isinstance(gold, Eq) and isinstance(given, Eq) and gold != given


def _is_assignment(parsed: Any) -> bool:
    return isinstance(parsed, Eq) and parsed.lhs.is_Symbol


def _order(value: Any) -> tuple[Any, ...]:
    return tuple(part.evalf(3) for part in value.as_real_imag())


def _values(parsed: Any) -> Iterator[Any]:
    if isinstance(parsed, MatrixBase | FiniteSet | Tuple | Union | Interval | And):
        members = parsed.args[:2] if isinstance(parsed, Interval) else parsed
        for member in members.args if isinstance(members, Union | And | FiniteSet) else members:
            yield from _values(member)
    elif isinstance(parsed, Rel):
        sides = [side for side in (parsed.lhs, parsed.rhs) if not side.is_Symbol]
        yield from _shape(parsed) if len(sides) == 2 and parsed.free_symbols else _values(Tuple(*sides))
    elif (value := _at(parsed, 0)).is_finite:
        yield value


def _shape(parsed: Any) -> Iterator[Any]:
    """Of the difference of its sides, which stays the same when both are multiplied or a term changes sides."""
    first, *others = (_at(parsed.lhs - parsed.rhs, point) for point in range(3))
    return (other / first for other in others)


def _at(expression: Expr, point: int) -> Any:
    """Each variable gets a value of its own, which is the same in both formulas."""
    if expression.has(UnevaluatedExpr):
        raise TypeError("A percentage may stand for either of two values.")
    sample = {name: Rational(pow(sum(map(ord, str(name))), point + 1, 97) + 1, 83) for name in expression.free_symbols}
    # Where terms cancel, only noise would be left, and `strict` raises.
    return expression.doit().subs(sample).evalf(30, strict=True)


# The first call builds the parser, and that must not count against a reply's time.
equivalent(["\\frac{x}{2}"], ["0.5x"])
