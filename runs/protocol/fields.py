"""The field types that request bodies share, and the rule for a path inside a run's folder."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field, StrictInt, StringConstraints, WithJsonSchema

from runs.protocol.text import storable_text

MAX_DOLLARS = 100_000_000
MAX_SECONDS = 366 * 24 * 3600
Seconds = Annotated[StrictInt, Field(ge=1, le=MAX_SECONDS)]
Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Tag = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64)]
Tags = Annotated[list[Tag], Field(max_length=50)]
Notes = Annotated[str, Field(max_length=100_000)]

MAX_PATH_BYTES = 1024
# Where a file goes that is stored after its run has ended, if an output has its name already.
LATER_FOLDER = "_later/"


def _exact(value: object) -> str:
    # Decimal(0.1) has 55 digits, and whoever sent 0.1 meant one.
    text = str(value).strip()
    if not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?", text):
        raise ValueError('must be US dollars as a plain decimal, such as "1000.50", with no symbol or comma')
    return text


_Money = Annotated[
    Decimal,
    Field(le=MAX_DOLLARS, decimal_places=6, allow_inf_nan=False),
    BeforeValidator(_exact),
    WithJsonSchema({"type": ["string", "number"], "description": "US dollars, as a decimal.", "examples": ["1.00"]}),
]
Dollars = Annotated[_Money, Field(gt=0)]
DollarsOrZero = Annotated[_Money, Field(ge=0)]


def inner_path(path: str) -> str:
    """The path without `.` parts or doubled slashes. Raises ValueError if it could leave the folder."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if path.startswith("/") or ".." in parts or not parts:
        raise ValueError("must be a relative path inside the run's folder, without '..'")
    if storable_text(path) != path or len(path.encode()) > MAX_PATH_BYTES:
        raise ValueError(f"must be valid text of at most {MAX_PATH_BYTES} bytes")
    return "/".join(parts)
