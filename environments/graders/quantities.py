"""Reads numbers, with their currency, scale and unit, out of text. Nothing here evaluates it."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache

MAX_DIGITS = 400
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"k": 10**3, "m": 10**6, "b": 10**9, "bn": 10**9}
_NAMES = {
    "$": ("usd", "dollar", "dollars"),
    "€": ("eur", "euro", "euros"),
    "£": ("gbp",),
    "¥": ("jpy", "yen"),
    "%": ("percent", "per cent", "pct"),
}
SYMBOLS = {name: symbol for symbol, names in _NAMES.items() for name in (symbol, *names)}
_UNIT_WORD = r"[°µμΩA-Za-z]{1,20}(?:\^-?\d|[²³])?"
# Words that go on with the sentence, and so are not the number's unit.
_PROSE = (
    r"(?:a|as|at|am|and|or|to|is|was|for|of|on|so|if|the|but|which|that|when|since|because|after|each|total)\b|in [a-z]"
)


@dataclass(frozen=True)
class Quantity:
    # None when it has too many digits to compare, or divides by zero.
    number: Fraction | None
    scale: int | None
    unit: str | None
    start: int
    end: int
    is_fraction: bool


def quantities_in(text: str, decimal_mark: str) -> list[Quantity]:
    return [_quantity(found, decimal_mark) for found in _grammar(decimal_mark).finditer(text)]


@cache
def _grammar(decimal_mark: str) -> re.Pattern[str]:
    point, groups = (r"\.", ",\u00a0\u202f\u2009") if decimal_mark == "point" else (",", ". \u00a0\u202f\u2009")
    whole = rf"(?:[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+(?![0-9])|[0-9]+)"
    return re.compile(
        # A minus that follows a number, as in "12-5", is an operator and not a sign.
        r"(?P<sign>(?<![\w)])-)?(?:(?P<currency>[$€£¥])\s?(?P<inner_sign>-)?)?"
        r"(?:(?P<wholes>[0-9]{1,30}) (?=[0-9]{1,2}/[0-9]))?"
        rf"(?P<digits>{whole}(?:{point}[0-9]+)?|(?<![\w.]){point}[0-9]+)"
        r"(?:(?:[eE]|\s?[×x]\s?10\^)(?P<exponent>[-+]?[0-9]{1,3})(?![0-9])|/(?P<divisor>[0-9]{1,30}))?"
        # Without a currency, M, B and K are units.
        r"(?:\s?(?P<scale>(?i:hundred|thousand|million|billion|trillion|bn)|k|(?(currency)[KMBm]|(?!)))s?\b)?"
        rf"(?:[^\S\n]{{0,3}}(?!{_PROSE})(?P<unit>[%$€£¥]|per cent|{_UNIT_WORD}(?:[/·]{_UNIT_WORD}){{0,3}}))?"
    )


def _quantity(found: re.Match[str], decimal_mark: str) -> Quantity:
    unit = found["currency"] or found["unit"]
    scale = SCALES[found["scale"].casefold()] if found["scale"] and found["scale"].isascii() else None
    unit = unit and SYMBOLS.get(unit.lower(), unit)
    return Quantity(_number(found, decimal_mark), scale, unit, *found.span(), bool(found["divisor"]))


def _number(found: re.Match[str], decimal_mark: str) -> Fraction | None:
    point = "." if decimal_mark == "point" else ","
    digits = re.sub(f"[^0-9{point}]", "", found["digits"]).replace(",", ".")
    divisor = int(found["divisor"] or 1)
    if len(digits) > MAX_DIGITS or not divisor:
        return None
    number = Fraction(Decimal(f"{digits}e{found['exponent'] or 0}")) / divisor + int(found["wholes"] or 0)
    return -number if found["sign"] or found["inner_sign"] else number
