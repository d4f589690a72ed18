"""The one reader of numbers, with their sign, currency, scale and unit. Nothing here evaluates text."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache

from environments.graders.markup import compile_rewrites, rewritten, without_emphasis, without_latex

MAX_DIGITS = 400
_SCALE_NAMES: dict[int | Fraction, str] = {
    10**2: "hundred hundreds",
    10**3: "thousand thousands tausend mil mille тыс тысяч тысячи тысяча mila duizend tysięcy ribu nghìn ألف آلاف",
    10**5: "lakh lakhs",
    10**6: "million millions millionen millones millón milhão milhões milione milioni miljoen milion milionów milyon "
    "juta triệu mio mn млн миллион миллиона миллионов مليون ملايين",
    10**7: "crore crores",
    10**9: "billion billions milliard milliards milliarde milliarden mrd bn млрд "
    "miliardo miliardi miljard miliar milyar bilhão bilhões tỷ миллиард миллиарда миллиардов مليار",
    10**12: "trillion trillions",
    10**15: "quadrillion quadrillions",
    Fraction(1, 2): "half halves",
    Fraction(1, 3): "thirds",
    Fraction(1, 10): "tenths",
    Fraction(1, 100): "hundredths",
    Fraction(1, 1000): "thousandths",
}
SCALE_WORDS = {name: Fraction(scale) for scale, names in _SCALE_NAMES.items() for name in names.split()}
# These multiply: 3千万 is thirty million.
_SCALE_CHARACTERS = (
    {"百": 100, "千": 10**3, "천": 10**3, "兆": 10**12}
    | dict.fromkeys("万萬만", 10**4)
    | dict.fromkeys("亿億억", 10**8)
)
_SCALE_LETTERS = {"k": 10**3, "m": 10**6, "b": 10**9}
_NAMES = {
    "$": ("usd", "dollar", "dollars"),
    "€": ("eur", "euro", "euros"),
    "£": ("gbp",),
    "¥": ("jpy", "yen", "円", "元"),
    "₹": ("inr", "rs", "rupee", "rupees"),
    "%": ("percent", "per cent", "pct"),
}
SYMBOLS = {name: symbol for symbol, names in _NAMES.items() for name in (symbol, *names)}
_CURRENCY = r"[$€£¥₹₩₽]"
_UNIT_WORD = r"[°μΩA-Za-zÀ-ÖØ-öø-žА-я]{1,20}(?:\^-?\d)?"
# Chinese and Japanese have no spaces to end a word, so their units are listed.
_CJK_UNIT = r"小时|時間|分钟|[千厘毫]?[米克升]|公[里斤]|[元円角秒度个岁天年月日]|分(?!之)"
# Words that go on with the sentence, and so are not the number's unit.
_PROSE = (
    r"(?:a|as|at|am|and|or|to|is|was|for|of|on|so|if|the|but|which|that|when|since|because|after|each|total"
    r"|equals|plus|minus|out|over|squared|cubed|ou|oder|или)\b|in [a-z\d]|(?:times|choose|mod|point) \d"
)
_DECIMAL = {"point": r"\.", "comma": "[,.]"}
_GROUP_MARKS = {"point": ", '", "comma": ". '"}


def _degrees(found: re.Match[str]) -> str:
    return f"°{''.join(found.groups('')).upper()}"


_SPELLINGS = compile_rewrites(
    # GSM8K's calculator notes.
    (r"<<[^<>\n]{0,200}>>", ""),
    # As accountants write a negative amount.
    (r"^\(([$€£]?\d[\d.,]*%?)\)$|^(\d[\d.,]*)-$", lambda found: f"-{found[1] or found[2]}"),
    (r"(?<=\d) ?[x·] ?(?=\d)", " × "),
    (r"(?:°|degrees?) ?(?:([CF])\b|(?i:(c)elsius|(f)ahrenheit))", _degrees),
    (
        r"(?i)(?:\b(?:negative|minus|moins|menos?|минус) |负|負|零下|マイナス|(?<![ぁ-ヿ])ー|마이너스 ?)(?=[$€£]?\d)",
        "-",
    ),
    # Apart from its number, a dash is a sign only where it can be neither a bullet nor a subtraction.
    (r"(^(?!.*\n)|[=≈:(] ?|\b(?:is|be|to|equals|get) )- (?=[$€£]?\.?\d)", r"\1-"),
    (r"\b(USD|EUR|GBP|JPY|INR|Rs)\.? ?(?=\d)", lambda found: SYMBOLS[found[1].lower()]),
    (r"\^\(([-+]?\d+)\)", r"^\1"),
    (r"(?<![\w.,-])(\d[\d.]{0,9}(?: ?°[CF]?| degrees?)?) below zero", r"-\1"),
    (r"(?<![\d.])(\d{1,9})分之(\d+)", r"\2/\1"),
    (r"百分之(\d[\d.]*)", r"\1%"),
)


@dataclass(frozen=True)
class Quantity:
    # None when it has too many digits to compare, or divides by zero.
    number: Fraction | None
    scale: Fraction | None
    unit: str | None
    start: int
    end: int
    is_fraction: bool


def plain_numbers(text: str) -> str:
    """The text that `quantities_in` reads, from one of plain characters."""
    return rewritten(without_latex(without_emphasis(text)).strip(), _SPELLINGS)


def quantities_in(text: str, decimal_mark: str) -> list[Quantity]:
    """Digits in a name, such as CO2 or x_1, are no number."""
    return [_quantity(found) for found in _grammar(decimal_mark).finditer(text) if not found["name"]]


@cache
def _grammar(decimal_mark: str) -> re.Pattern[str]:
    point = _DECIMAL[decimal_mark]
    groups = [rf"[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+" for mark in _GROUP_MARKS[decimal_mark]]
    indian = [r"[1-9]\d?(?:,\d\d)+,\d{3}"] if decimal_mark == "point" else []
    whole = rf"(?:(?:{'|'.join(groups + indian)})(?!\d)|\d+)"
    words = "|".join(sorted(SCALE_WORDS, key=len, reverse=True))
    return re.compile(
        r"(?P<name>(?<![A-Za-z])[A-Za-z]+_?\d[\dA-Za-z_]*)|"
        # A minus that follows a number or a name, as in "12-5", is an operator and not a sign.
        rf"(?P<sign>(?<![0-9A-Za-zА-я)%])-)?(?:(?P<currency>{_CURRENCY}) ?(?P<inner_sign>-)?)?"
        r"(?:(?P<wholes>\d{1,30})(?: | and )(?=\d{1,2}/\d))?"
        r"(?:10\^(?P<power>[-+]?\d{1,3})(?!\d|\.\d)"
        rf"|(?:(?P<whole>{whole})|(?<![\w.,])(?=\.\d))(?:{point}(?P<decimals>\d+))?"
        r"(?:(?:[eE]| ?× ?10\^)(?P<exponent>[-+]?\d{1,3})(?!\d|\.\d)"
        rf"|(?:/| / )(?P<divisor>{whole})(?!{point}\d))?)"
        # Apart from the digits and with no currency, M, B and K are units.
        rf"(?: ?(?P<scale>(?:(?i:(?:{words})(?: (?:{words}))?)|k|(?(currency)[KMBm]|(?<=\d)[KMB]))(?![^\W\d])"
        rf"|[{''.join(_SCALE_CHARACTERS)}]{{1,3}}(?![米克瓦卡焦帕分])))?"
        rf"(?: ?(?!{_PROSE})(?P<unit>%|{_CURRENCY}(?!\d)|per cent|{_CJK_UNIT}|{_UNIT_WORD}(?:[/·]{_UNIT_WORD}){{0,3}}"
        r"(?![\dA-Za-z_])|[hm](?=\d)))?",
    )


def _quantity(found: re.Match[str]) -> Quantity:
    unit = found["currency"] or found["unit"]
    unit = unit and SYMBOLS.get(unit.lower(), unit)
    scale = _scale(found["scale"].casefold()) if found["scale"] else None
    return Quantity(_number(found), scale, unit, *found.span(), bool(found["divisor"]))


def _scale(written: str) -> Fraction:
    scale = Fraction(1)
    for word in written if written[0] in _SCALE_CHARACTERS else written.split():
        scale *= SCALE_WORDS.get(word) or _SCALE_CHARACTERS.get(word) or _SCALE_LETTERS.get(word, 1)
    return scale


def _number(found: re.Match[str]) -> Fraction | None:
    whole, divisor = (re.sub(r"\D", "", found[name] or "") for name in ("whole", "divisor"))
    digits = "1" if found["power"] else f"{whole}.{found['decimals'] or 0}"
    if len(digits) + len(divisor) > MAX_DIGITS or not int(divisor or 1):
        return None
    number = Fraction(Decimal(f"{digits}e{found['power'] or found['exponent'] or 0}"))
    number = number / int(divisor or 1) + int(found["wholes"] or 0)
    return -number if found["sign"] or found["inner_sign"] else number
