"""Tells a file's format from its bytes, because its name is often wrong."""

import gzip
import io
import json
import re
import zlib

from environments.task_sets.limits import MAX_UNPACKED_MIB, MEBIBYTE
from environments.task_sets.options import Options
from environments.task_sets.readers.delimited import read_delimited
from environments.task_sets.readers.json_tables import read_json
from environments.task_sets.table import Table, Unreadable

FORMATS = "CSV, TSV, JSON Lines, JSON, Parquet or .xlsx"
_OTHERS = {
    rb"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    rb"%PDF": "a PDF document",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file",
    rb"SQLite format": "a database",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf": "compressed with something other than gzip",
    rb"version https://git-lfs": "a Git LFS pointer, and not the data that it points to",
    rb"(?i)\s*<(?:!doctype|html|\?xml|table)": "a web page or XML",
    rb"\{\\rtf": "a rich text document",
}
_COMMENT = re.compile(r"^[ \t]*(?://|#)[^\r\n]*", re.MULTILINE)
_JSON = re.compile(r"\s*(?:\{\s*[\"'}]|\[\s*[\[{\]\"])")


def tables_in(content: bytes, options: Options) -> list[Table]:
    notes: list[str] = []
    if content.startswith(b"\x1f\x8b"):
        content = _unpacked(content)
    # These two libraries take a third of a second each to import.
    if content.startswith(b"PAR1"):
        from environments.task_sets.readers.parquet import read_parquet

        return [read_parquet(content, notes)]
    if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        from environments.task_sets.readers.workbook import read_workbook

        return read_workbook(content, options, notes)
    for start, what in _OTHERS.items():
        if re.match(start, content[:1000]):
            raise Unreadable(f"This is {what}. Save the tasks as {FORMATS}.")
    text = _decoded(content, options.encoding)
    if text.count("\0", 0, 1000) > 3:
        raise Unreadable(f"This is not text. Save the tasks as {FORMATS}.")
    text = _without_fence(text)
    if _JSON.match(uncommented := _COMMENT.sub("", text)):
        return read_json(uncommented, notes)
    return [read_delimited(text, options, notes)]


def _decoded(content: bytes, encoding: str | None) -> str:
    """Unicode in any form. A code page must be named, since a wrong guess would change letters and signs unseen."""
    try:
        return content.decode(encoding or json.detect_encoding(content)).lstrip("\ufeff").rstrip("\x1a")
    except LookupError:
        raise Unreadable(f"{encoding} is not the name of an encoding.", "encoding") from None
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise Unreadable(
            f"Line {line:,} is not {(encoding or getattr(error, 'encoding', '')).upper()} text. Save the file as UTF-8 "
            "(in Excel, “CSV UTF-8”), or name its encoding: cp1252 is Windows in English and Western Europe.",
            "encoding",
        ) from None


def _without_fence(text: str) -> str:
    """A table that was copied from a chat comes inside one. Its lines keep their numbers."""
    opening = re.match(r"\s*```[a-z]*(?=[\r\n])", text)
    return text[opening.end() :].rstrip().removesuffix("```") if opening else text


def _unpacked(content: bytes) -> bytes:
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_UNPACKED_MIB * MEBIBYTE + 1)
    except (OSError, EOFError, zlib.error):
        raise Unreadable("The gzip file is damaged or cut short.") from None
    if len(unpacked) > MAX_UNPACKED_MIB * MEBIBYTE:
        raise Unreadable(f"The file unpacks to more than the limit of {MAX_UNPACKED_MIB} MiB.")
    return unpacked
