"""Names, reasons and logs are other people's text. None of it may drive the reader's terminal."""

from __future__ import annotations

import codecs
import json
import re
import sys
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TextIO

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Colours, erasing the line, and the step up that stacked progress bars take.
_HARMLESS = r"\x1b\[[0-9;:]{0,64}m|\x1b\[[012]?K|\x1b\[1?A"
_LOG_CONTROL = re.compile(rf"({_HARMLESS})|\x1b\[[0-?]{{0,64}}[@-~]|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,64})?\Z")


def safe(text: object) -> str:
    """On one line, with control characters spelled out."""
    return _UNSAFE.sub(lambda found: found.group().encode("unicode_escape").decode(), str(text))


def write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def show(*lines: str) -> None:
    """A command's result."""
    write(sys.stdout, "".join(f"{safe(line)}\n" for line in lines))


def say(*lines: str) -> None:
    """Anything else. Nobody may be listening any more, and that must not end a job."""
    with suppress(OSError):
        write(sys.stderr, "".join(f"{safe(line)}\n" for line in lines))


def print_json(value: Any) -> None:
    write(sys.stdout, json.dumps(value) + "\n")


def local_time(moment: str) -> str:
    """Of a time as the API writes it."""
    return f"{datetime.fromisoformat(moment.replace('Z', '+00:00')).astimezone():%Y-%m-%d %H:%M}"


def width(text: str) -> int:
    return sum(0 if unicodedata.combining(each) else 1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[safe(cell) for cell in row] for row in rows]
    widths = [max(map(width, column)) for column in zip(*cells)]
    return ["  ".join(cell + " " * (room - width(cell)) for cell, room in zip(row, widths)).rstrip() for row in cells]


class LogText:
    """Decodes a log that arrives in pieces, which may end inside a character or an escape sequence."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def plain(self, piece: bytes, *, final: bool = False) -> str:
        return self._decoder.decode(piece, final)

    def for_terminal(self, piece: bytes) -> str:
        text = self._held + self.plain(piece)
        unfinished = _UNFINISHED.search(text)
        self._held = unfinished.group() if unfinished else ""
        return _LOG_CONTROL.sub(lambda found: found.group(1) or "", text.removesuffix(self._held))
