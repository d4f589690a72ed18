"""The table that every reader returns, an import's limits, and a cell's text, which no file format changes."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from environments.episodes import Split
from runs.protocol.text import MAX_DEPTH, storable_text

MEBIBYTE = 2**20
# All the tables of one import, together; and all its files, with archives and Parquet that hold images or audio.
MAX_FILES_MIB = 256
MAX_BULK_MIB = 4096
MAX_FILES = 100
# What a compressed file may unpack to, and what the tasks may come to.
MAX_UNPACKED_MIB = 512
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1000
MAX_CELLS = 50_000_000
MAX_TASK_CHARACTERS = 2_000_000
PREVIEW_ROWS = 5000

Row = dict[str, Any]
_INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"

MAX_LITERAL_CHARACTERS = 200_000
# pandas writes a dataset's lists as NumPy prints them, with no commas. Python would join such texts into one.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\d])(\s+(?=['"{\d-]))?""")


class Unreadable(Exception):
    """Nothing can be imported. `option` names the import option that could fix that."""

    def __init__(self, message: str, option: str | None = None, sheets: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.option = option
        self.sheets = list(sheets)


class BadRow(Exception):
    """A row that cannot be a task. The message follows "Row 7", and `option` names the option that would fix it."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True, slots=True, eq=False)
class Embedded:
    """Bytes in a cell. They wait on disk."""

    size: int
    read: Callable[[], bytes]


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
    # The bytes that its cells have held so far.
    embedded: Callable[[], int] = int
    # Every sheet that could have been chosen.
    sheets: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def column_key(name: object) -> str:
    """The name in snake case, so that spelling does not matter and it can be a keyword argument."""
    return re.sub(r"\W+", "_", str(name)).strip("_").casefold()


def quoted(value: object, most: int = 60) -> str:
    text = " ".join(str(value)[: most * 2].split())
    return f"“{text[:most]}…”" if len(text) > most else f"“{text}”"


def cell(row: Row, column: str | None) -> Any:
    key, _, inner = (column or "").partition(".")
    value = row.get(key) if key else None
    if not inner:
        return value
    fields = value.items() if isinstance(value, dict) else ()
    return next((item for name, item in fields if column_key(name) == inner), None)


def text_in(row: Row, column: str | None) -> str:
    """The cell's text, or empty if it cannot be read."""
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


def leaves(value: Any) -> Iterator[Any]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), list | dict):
            waiting += reversed(value.values() if isinstance(value, dict) else value)
        else:
            yield value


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
    """The value in JSON's types. Raises RecursionError when it is nested too deeply."""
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
        case bytes() | Embedded():
            return None
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case date() | time():
            return str(value)
    return str(value)


def structure_in(value: Any) -> Any:
    """A list or an object that a spreadsheet holds as text: JSON, or Python as pandas writes it."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(
                _ITEM.sub(lambda item: item[1] + "," * bool(item[2]), value[:MAX_LITERAL_CHARACTERS])
            )
    return value
