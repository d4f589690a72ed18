"""The cells of a row, and their text, which is the same whichever format held them."""

import json
import math
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from environments.task_sets.table import column_key
from runs.protocol.text import MAX_DEPTH, storable_text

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
