"""Excel workbooks. A cell is read as the text that its author saw, which its number format decides."""

import io
import operator
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import WINDOWS_EPOCH
from openpyxl.utils.escape import unescape

from environments.task_sets.names import split_named
from environments.task_sets.options import Options
from environments.task_sets.readers.spreadsheets import SAMPLE_LINES, Line, filled, header_in, headings_in, records
from environments.task_sets.table import (
    MAX_CELLS,
    MAX_ROWS,
    MAX_UNPACKED_MIB,
    MEBIBYTE,
    Table,
    Unreadable,
    number_text,
    quoted,
    text_of,
)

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

MAX_SHEETS = 200
# Real workbooks pack to a tenth or so.
MAX_PACKING = 200
_MERGE = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')

warnings.filterwarnings("ignore", module="openpyxl")


def read_workbook(content: bytes, options: Options, notes: list[str]) -> list[Table]:
    with _as_unreadable():
        _check_archive(content)
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    sheets = {sheet.title: sheet for sheet in book.worksheets[:MAX_SHEETS]}
    chosen = _chosen(sheets, options.sheet)
    if others := [title for title in sheets if title not in chosen]:
        notes.append(f"Read: {', '.join(map(quoted, chosen))}. Left out: {', '.join(map(quoted, others))}.")
    return [
        Table(
            records(_lines(sheets[title]), options.header_row, notes),
            part=title if len(sheets) > 1 else None,
            split=split_named(title),
            delimiter="",
            sheets=list(sheets),
            notes=notes,
        )
        for title in chosen
    ]


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise Unreadable(f"The workbook is damaged or cut short ({type(error).__name__}). Save it again.") from None


def _check_archive(content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise Unreadable("This is a zip archive, but not an .xlsx workbook. Unpack it, or save it as .xlsx or CSV.")
        # zipfile never reads past the size that a member declares.
        unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > min(MAX_UNPACKED_MIB * MEBIBYTE, max(len(content) * MAX_PACKING, 32 * MEBIBYTE)):
        limit = f"{MAX_UNPACKED_MIB} MiB, or {MAX_PACKING} times its size"
        raise Unreadable(f"The workbook unpacks to {unpacked // MEBIBYTE:,} MiB. The limit is {limit}. Save it as CSV.")


def _chosen(sheets: dict[str, Any], wanted: str | None) -> list[str]:
    if wanted:
        if titles := [title for title in sheets if title.strip().casefold() == wanted.strip().casefold()]:
            return titles
        raise Unreadable(
            f"There is no sheet {quoted(wanted)}. There are {', '.join(map(quoted, sheets))}.", "sheet", sheets
        )
    visible = {title: sheet for title, sheet in sheets.items() if sheet.sheet_state == "visible"}
    samples = {title: list(islice(_lines(sheet), SAMPLE_LINES)) for title, sheet in visible.items()}
    ranks = {title: (headings_in(header_in(lines)[1]), len(lines)) for title, lines in samples.items() if lines}
    splits = [title for title in ranks if split_named(title)]
    if len({split_named(title) for title in splits}) > 1:
        return splits
    candidates = [title for title, (headings, _) in ranks.items() if headings > 1]
    if len(candidates) > 1:
        raise Unreadable(
            f"Several sheets hold tasks: {', '.join(map(quoted, candidates))}. Choose one.", "sheet", sheets
        )
    return [max(ranks, key=ranks.__getitem__)] if ranks else []


def _lines(sheet: Any) -> Iterator[Line]:
    return filled(_grid(sheet))


def _grid(sheet: Any) -> Iterator[list[str]]:
    cells = characters = 0
    with _as_unreadable():
        # Many programs write a wrong size, which would cut the sheet short.
        sheet.reset_dimensions()
        for number, texts in enumerate(_unmerged(sheet)):
            cells, characters = cells + len(texts), characters + sum(map(len, texts))
            if cells > MAX_CELLS or number > 2 * MAX_ROWS or characters > MAX_UNPACKED_MIB * MEBIBYTE:
                limits = f"{MAX_ROWS:,} rows, {MAX_CELLS:,} cells or {MAX_UNPACKED_MIB} MiB of text"
                raise Unreadable(f"The sheet has more than {limits}.")
            yield texts


def _unmerged(sheet: Any) -> Iterator[list[str]]:
    """A cell that is merged down over several rows belongs to each of them, and the file has it in the first alone."""
    merges = _merges(sheet)
    # By column, the text of the merged cell and its last row.
    spanning: dict[int, tuple[str, int]] = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        texts = ["" if cell.value is None else shown(cell.value, cell.number_format or "") for cell in row]
        if any(texts):
            spanning = {column: span for column, span in spanning.items() if number <= span[1]}
            for column, (text, _) in spanning.items():
                texts += [""] * (column + 1 - len(texts))
                texts[column] = text
            spanning |= {column: (texts[column], last) for column, last in merges[number] if column < len(texts)}
        yield texts


def _merges(sheet: Any) -> defaultdict[int, list[tuple[int, int]]]:
    """By its first row, each merged cell's column and last row. openpyxl skips these when it streams."""
    with sheet._get_source() as source:
        references = _MERGE.findall(source.read())
    merges = defaultdict(list)
    for column, first, _, last in (range_boundaries(reference.decode()) for reference in references):
        merges[first].append((column - 1, last))
    return merges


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
