"""Cleans and hashes text and JSON, and holds the limits that environments share with events."""

import hashlib
import json
import math
import re
from typing import Any

MAX_DEPTH = 100
_PLAIN_MARKS = str.maketrans("‘’“”–—−", "''\"\"---")
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")

MAX_GRADING_CHARACTERS = 65_536
# Rewards are summed in doubles, so larger ones could make a mean overflow.
MAX_REWARD = 1e100

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False)


def storable_text(text: str) -> str:
    """Postgres refuses NUL and lone surrogates, and one of them would fail a whole batch."""
    if text.isascii() and "\x00" not in text:
        return text
    return _UNSTORABLE.sub("\ufffd", text)


def loosely(text: str) -> str:
    """Normalises case, spacing and typography, so that near-identical tasks do not land on two sides of a split."""
    return " ".join((text if text.isascii() else text.translate(_PLAIN_MARKS)).casefold().split())


def json_number(number: float) -> float | str:
    """The number itself, or the name of one that JSON cannot hold."""
    if math.isfinite(number):
        return number
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


def storable(value: Any, depth: int = 0) -> Any:
    """A copy of decoded JSON that a jsonb column accepts. Raises RecursionError beyond `MAX_DEPTH` levels."""
    if isinstance(value, str):
        return storable_text(value)
    if isinstance(value, float):
        return json_number(value)
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {storable_text(key): storable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [storable(item, depth + 1) for item in value]
    return value


def canonical_json(value: Any) -> bytes:
    return _CANONICAL.encode(value).encode()


def digest_of(value: Any) -> str:
    return hashlib.sha256(canonical_json(value)).hexdigest()
