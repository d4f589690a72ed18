"""Reads numbers, with their currency, scale and unit, out of text. Nothing here evaluates it."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache

MAX_DIGITS = 400
SCALES = {"thousand": 10**3, "k": 10**3, "million": 10**6, "billion": 10**9, "bn": 10**9, "trillion": 10**12}
_NAMES = {
    "$": ("usd", "dollar", "dollars"),
    "€": ("eur", "euro", "euros"),
    "£": ("gbp",),
    "¥": ("jpy", "yen"),
    "%": ("percent", "per cent", "pct"),
}
SYMBOLS = {name: symbol for symbol, names in _NAMES.items() for name in (symbol, *names)}
_MARKUP = re.compile(r"\\(?:text|mathrm)\{|\\[ ;!]|[*}]")
_PLAIN_DIGITS = str.maketrans("−–－．％０１２３４５６７８９", "---.%0123456789")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(([$€£]?[0-9][0-9.,]*%?)\)|([0-9][0-9.,]*)-")
_SUBSTITUTES = {"\\%": "%", "\\$": "$", "{,}": ",", "\\,": "\u202f", "\\times": "×", "^{": "^"}
_UNIT_WORD = r"[°µμΩA-Za-z]{1,20}(?:\^-?\d|[²³])?"
# Words of a sentence that are also the names of units.
_PROSE = r"(?:a|as|at|am|and|or)\b|in [a-z]"


@dataclass(frozen=True)
class Quantity:
    # None when it has too many digits to compare, or divides by zero.
    number: Fraction | None
    scale: int | None
    unit: str | None
    start: int
    end: int


def without_markup(text: str) -> str:
    text = text.translate(_PLAIN_DIGITS)
    if negative := _ACCOUNTANTS_NEGATIVE.fullmatch(text):
        return f"-{negative[1] or negative[2]}"
    for old, new in _SUBSTITUTES.items():
        text = text.replace(old, new)
    text = re.sub(r"\\[dt]?frac\{(-?\d{1,30})\}\{(\d{1,30})\}", r"\1/\2", text)
    return _MARKUP.sub("", text)


def quantities_in(text: str, decimal_mark: str) -> list[Quantity]:
    return [_quantity(found, decimal_mark) for found in _grammar(decimal_mark).finditer(text)]


@cache
def _grammar(decimal_mark: str) -> re.Pattern[str]:
    point, groups = (r"\.", ",\u00a0\u202f\u2009") if decimal_mark == "point" else (",", ". \u00a0\u202f\u2009")
    whole = rf"(?:[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+(?![0-9])|[0-9]+)"
    return re.compile(
        # A minus that follows a number, as in "12-5", is an operator and not a sign.
        r"(?P<sign>(?<![\w)])-)?(?:(?P<currency>[$€£¥])\s?(?P<inner_sign>-)?)?"
        rf"(?P<digits>{whole}(?:{point}[0-9]+)?|(?<![\w.]){point}[0-9]+)"
        r"(?:(?:[eE]|\s?[×x]\s?10\^)(?P<exponent>[-+]?[0-9]{1,3})(?![0-9])|/(?P<divisor>[0-9]{1,30}))?"
        r"(?:\s?(?P<scale>(?i:thousand|million|billion|trillion|bn)|k)s?\b)?"
        rf"(?:[^\S\n]?(?!{_PROSE})(?P<unit>[%$€£¥]|per cent|{_UNIT_WORD}(?:[/·]{_UNIT_WORD}){{0,3}}))?"
    )


def _quantity(found: re.Match[str], decimal_mark: str) -> Quantity:
    unit = found["currency"] or found["unit"]
    scale = SCALES[found["scale"].casefold()] if found["scale"] and found["scale"].isascii() else None
    return Quantity(_number(found, decimal_mark), scale, unit and SYMBOLS.get(unit.lower(), unit), *found.span())


def _number(found: re.Match[str], decimal_mark: str) -> Fraction | None:
    point = "." if decimal_mark == "point" else ","
    digits = re.sub(f"[^0-9{point}]", "", found["digits"]).replace(",", ".")
    divisor = int(found["divisor"] or 1)
    if len(digits) > MAX_DIGITS or not divisor:
        return None
    number = Fraction(Decimal(f"{digits}e{found['exponent'] or 0}")) / divisor
    return -number if found["sign"] or found["inner_sign"] else number
