"""A cell as text, the same whichever format held it."""

import json
import math
import unicodedata
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from runs.protocol.text import MAX_DEPTH, storable_text

_INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"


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
