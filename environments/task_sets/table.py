import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from environments.episodes import Split
from runs.protocol.text import MAX_DEPTH, storable_text


# MERGED table.py: What every reader gives: numbered rows of named cells.
class Unreadable(Exception):
    """Nothing can be imported. `option` is the one that could put it right."""

    def __init__(self, message: str, option: str | None = None, sheets: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.option = option
        self.sheets = list(sheets)


class BadRow(Exception):
    """One row cannot be a task. The message follows "Row 7". `option` would make a task of it."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


# A reader gives a BadRow in place of the cells that it could not read.
Cells = dict[str, Any] | BadRow


@dataclass
class Table:
    rows: Iterator[tuple[int, Cells]]
    # What a row is called in this format.
    unit: str = "Row"
    # The sheet, or the key, where a file has several tables.
    part: str | None = None
    split: Split | None = None
    # Empty for a workbook, and None where the file is no spreadsheet.
    delimiter: str | None = None
    # Every sheet that could have been chosen.
    sheets: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def column_key(name: object) -> str:
    """Whatever its case and spacing, a column has one name, and a keyword argument can name it."""
    return re.sub(r"\W+", "_", str(name)).strip("_").casefold()


def quoted(value: object, most: int = 60) -> str:
    text = " ".join(str(value)[: most * 2].split())
    return f"“{text[:most]}…”" if len(text) > most else f"“{text}”"


# MERGED limits.py:
MEBIBYTE = 2**20
# All the files of one import, together.
MAX_FILES_MIB = 256
MAX_FILES = 100
# What a compressed file may unpack to, and what the tasks may come to.
MAX_UNPACKED_MIB = 512
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1000
MAX_CELLS = 50_000_000
MAX_TASK_CHARACTERS = 2_000_000
PREVIEW_ROWS = 5000


# MERGED cells.py: The cells of a row, and their text, which is the same whichever format held them.
Row = dict[str, Any]
_INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"


def cell(row: Row, column: str | None) -> Any:
    key, _, inner = (column or "").partition(".")
    value = row.get(key) if key else None
    if not inner:
        return value
    fields = value.items() if isinstance(value, dict) else ()
    return next((item for name, item in fields if column_key(name) == inner), None)


def text_in(row: Row, column: str | None) -> str:
    """For judging a column, where a cell that cannot be read says nothing."""
    with suppress(RecursionError):
        return text_of(single(cell(row, column)))
    return ""


def single(value: Any) -> Any:
    """The item of a list of one, or of a list of one text that several people gave."""
    if not (isinstance(value, list) and value):
        return value
    return value[0] if len(value) == 1 or all(isinstance(each, str) and each == value[0] for each in value) else value


def is_filled(value: Any) -> bool:
    return value not in (None, "", [], {}, "[]")


def most(tests: Iterable[object]) -> bool:
    results = [bool(test) for test in tests]
    return sum(results) > len(results) / 2


def clean(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.replace("\u00a0", " ")).strip().strip(_INVISIBLE)
    return storable_text(text).strip()


def text_of(value: Any) -> str:
    value = plain(value)
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float():
            return number_text(value)
        case list() | dict():
            return json.dumps(value, ensure_ascii=False) if value else ""
    return clean(str(value))


def number_text(number: float) -> str:
    """A whole number has no ".0": tables turn whole numbers into floats as soon as a cell is empty."""
    return f"{Decimal(repr(number)).normalize():f}" if 1e-20 < abs(number) < 1e16 or not number else repr(number)


def plain(value: Any, depth: int = 0) -> Any:
    """As JSON can hold it. Raises RecursionError when it is nested too deeply."""
    if depth > MAX_DEPTH:
        raise RecursionError
    match value:
        case str():
            return storable_text(value.replace("\0", ""))
        case None | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {storable_text(str(key)): plain(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [plain(item, depth + 1) for item in value]
        case bytes():
            return None
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case date() | time():
            return str(value)
    return str(value)
