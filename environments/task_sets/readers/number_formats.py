"""The text that a spreadsheet shows for a value, which its number format decides."""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from typing import Any

from openpyxl.utils.datetime import WINDOWS_EPOCH
from openpyxl.utils.escape import unescape

from environments.task_sets.cells import number_text, text_of

# Stands for the date that Excel makes of a typed 1/2 or 3-4.
PARTIAL_DATE = "#DATE!"
# Excel's own limit.
MAX_FORMAT = 255

_LITERAL = re.compile(r'"([^"]*)"|\\(.)')
# Colours, locales, currencies and padding. [h], [m] and [s] are elapsed time.
_DECORATION = re.compile(r"\[(?![hms]+])[^]]*]|[_*].", re.IGNORECASE)
_SECTION = re.compile(r'(?:^|;)((?:"[^"]*"|[\\_*].|[^;])*)')
_CONDITION = re.compile(r"\[(<=|>=|<>|[<>=])(-?\d+(?:\.\d+)?)]")
_COMPARE = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DIGITS = re.compile(r'(?:[0-9#?],*|General)(?=(?:[^"]*"[^"]*")*[^"]*$)', re.IGNORECASE)
_DATE_TOKEN = re.compile(r'"[^"]*"|\\.|\[[hms]+]|AM/PM|A/P|y+|m+|d+|h+|s+|\.0+|.', re.IGNORECASE)
_NAMES = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "yy": "%y", "yyyy": "%Y", "am/pm": "%p", "a/p": "%p"}
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}


def shown(value: Any, number_format: str) -> str:
    if isinstance(value, str):
        return unescape(value)
    sections = _SECTION.findall(number_format[:MAX_FORMAT])
    if isinstance(value, date | time | timedelta):
        return _moment(value, _DECORATION.sub("", sections[0]))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return text_of(value)
    form = _DECORATION.sub("", _section_for(value, sections))
    before, *rest = map(_unquoted, _DIGITS.split(form))
    if not rest and re.search(r"\w", before):
        return before.strip()
    # A unit or a name, as in Q3, is kept. A currency and thousands separators, which change no value, are not.
    name = before.lstrip() if re.fullmatch(r" *[^\W\d]+[ -]?", before) and not re.search("[.,]", form) else ""
    unit = rest[-1].rstrip() if rest and re.search(r"[^\W\d]|[%°]", rest[-1]) else ""
    return name + _number(value, form) + unit


def _section_for(value: float, sections: list[str]) -> str:
    """They are for positive numbers, negative ones and zero, unless they have conditions. A last one is for text."""
    sections = [each for each in sections[:3] if "@" not in each] or [""]
    usual = [value > 0 or (value == 0 and len(sections) < 3), value < 0 or len(sections) < 3, True]
    for section, applies in zip(sections, usual, strict=False):
        condition = _CONDITION.search(section)
        if _COMPARE[condition[1]](value, float(condition[2])) if condition else applies:
            return section
    return sections[0]


def _unquoted(form: str) -> str:
    return _LITERAL.sub(lambda literal: literal[1] or literal[2] or "", form)


def _number(value: float, form: str) -> str:
    form = re.sub(r'"[^"]*"|\\(?=[-( )])|\\[^-( )]', "", form)
    # Excel keeps fifteen digits, so 0.1 + 0.2 is 0.3.
    text = str(value) if isinstance(value, int) else number_text(float(f"{value:.15g}"))
    sign, size = "-" * (value < 0), Decimal(text).copy_abs()
    if fraction := re.search(r"([#0?] +)?[#0?]+/(\?+|[1-9]\d*)", form):
        return sign + _fraction(Fraction(size), fraction[2], mixed=bool(fraction[1]))
    if mask := re.fullmatch(r"\(?[0#]+(?:[-) ]+[0#]+)+", form):
        digits = iter(f"{size:.0f}".zfill(len(re.findall("[0#]", mask[0]))))
        return sign + re.sub("[0#]", lambda _: next(digits), mask[0]) + "".join(digits)
    if not (found := re.search(r"([0#?](?:,?[0#?])*)(?:\.([0#?]*))?(,*)(E[-+])?", form, re.IGNORECASE)):
        return text
    zeros, decimals, thousands = found[1].count("0"), found[2] or "", len(found[3])
    with localcontext(rounding=ROUND_HALF_UP):
        if found[4]:
            mantissa, _, power = f"{size:.{len(decimals)}E}".partition("E")
            return f"{sign}{mantissa}E{int(power) if size else 0:+03}"
        whole, _, part = f"{size.scaleb(2 * ('%' in form) - 3 * thousands):.{len(decimals)}f}".partition(".")
    sign *= bool((whole + part).strip("0"))
    part = part.rstrip("0").ljust(decimals.count("0"), "0")
    return f"{sign}{whole.zfill(zeros)}{'.' * bool(part)}{part}"


def _fraction(size: Fraction, denominator: str, mixed: bool) -> str:
    below = (
        int(denominator) if denominator.isdigit() else size.limit_denominator(10 ** len(denominator) - 1).denominator
    )
    above = round(size * below)
    whole, left = divmod(above, below)
    if not left:
        return str(whole)
    return f"{whole} {left}/{below}" if mixed and whole else f"{above}/{below}"


def _moment(value: date | time | timedelta, form: str) -> str:
    codes = _LITERAL.sub("", form).lower()
    if re.fullmatch(r"d+\W*mmm", codes):
        return PARTIAL_DATE
    moment = _as_datetime(value)
    # The order of day and month in 01/02/2026 follows the reader's computer, so a date in digits is given as ISO's.
    if "y" in codes and "d" in codes and "mmm" not in codes:
        clock = re.search("h.*", form, re.IGNORECASE) if "h" in codes else None
        form = f"yyyy-mm-dd {clock[0] if clock else ''}"
    tokens = _DATE_TOKEN.findall(form)
    return "".join(_token(moment, tokens, index) for index in range(len(tokens))).strip()


def _as_datetime(value: date | time | timedelta) -> datetime:
    if isinstance(value, timedelta):
        return WINDOWS_EPOCH + value
    if isinstance(value, time):
        return datetime.combine(WINDOWS_EPOCH, value)
    return value if isinstance(value, datetime) else datetime.combine(value, time())


def _token(moment: datetime, tokens: list[str], index: int) -> str:
    code = tokens[index].lower()
    if name := _NAMES.get(code):
        return moment.strftime(name)
    if code.startswith("[") and code[1:2] in _SECONDS_IN:
        return str(int((moment - WINDOWS_EPOCH).total_seconds()) // _SECONDS_IN[code[1]]).zfill(len(code) - 2)
    if code.startswith(".0"):
        return f".{moment.microsecond:06}"[: len(code)]
    if code[0] not in "ymdhs":
        return _unquoted(tokens[index])
    codes = [token.lower().lstrip("[") for token in tokens]
    before, after = (
        "".join(each[0] for each in side if each[:1].isalpha()) for side in (codes[:index], codes[index + 1 :])
    )
    numbers = {
        "y": moment.year,
        # After hours or before seconds, m is the minute.
        "m": moment.minute if before.endswith("h") or after.startswith("s") else moment.month,
        "d": moment.day,
        "h": (moment.hour - 1) % 12 + 1 if {"am/pm", "a/p"} & set(codes) else moment.hour,
        "s": moment.second,
    }
    return str(numbers[code[0]]).zfill(min(len(code), 2))
