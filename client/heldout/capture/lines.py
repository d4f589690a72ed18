"""Separates a job's output into log text and event lines, in flat memory, wherever the chunks happen to end."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable

from heldout.media import may_hold_file
from heldout.protocol import MAX_EVENT_BYTES, PREFIXES

MAX_LINE_BYTES = 4 * MAX_EVENT_BYTES
# The console takes images and audio out of a line before it measures it. This fits in a request with others.
MAX_LINE_BYTES_WITH_MEDIA = 48 * MAX_EVENT_BYTES
MAX_FIELD_BYTES = MAX_EVENT_BYTES // 2
EXCERPT_BYTES = 4096

# Bounded, because without possessive repeats (Python 3.11) each escape costs memory until the match ends.
_STRING_BODY = re.compile(rb'[^"\\]*(?:\\.[^"\\]*){0,1000}', re.DOTALL)
_STRUCTURE = re.compile(rb'["{}\[\],]')

Sink = Callable[[bytes], None]

_PREFIX = re.compile(b"|".join(re.escape(prefix) for prefix in PREFIXES))
_PREFIX_STARTS = sorted({prefix[:size] for prefix in PREFIXES for size in range(1, len(prefix))}, key=len, reverse=True)
_JOINED = re.compile(rb"\}(?:%s)(?=\{)" % _PREFIX.pattern)
MAX_JOINED_EVENTS = 64


class StreamSplitter:
    """For stdout or stderr. An event runs from its prefix to the end of the line; the rest is log text."""

    def __init__(self, on_text: Sink, on_event: Sink) -> None:
        self._on_text = on_text
        self._on_event = on_event
        self._held = b""
        self._mid_line = False
        self._prefix = b""
        self._event: EventBuffer | None = None

    def feed(self, chunk: bytes) -> None:
        data, self._held, position = self._held + chunk, b"", 0
        while position < len(data):
            if self._event is None:
                position = self._read_text(data, position)
            else:
                position = self._read_event(self._event, data, position)

    def close(self) -> None:
        self._text(self._held)
        self._held = b""
        if self._event is not None:
            self._end_event(self._event)

    def _read_text(self, data: bytes, position: int) -> int:
        if found := _PREFIX.search(data, position):
            self._text(data[position : found.start()])
            self._prefix, self._event = found.group(), EventBuffer()
            return found.end()
        self._held = next((start for start in _PREFIX_STARTS if data.endswith(start, position)), b"")
        self._text(data[position : len(data) - len(self._held)])
        return len(data)

    def _read_event(self, event: EventBuffer, data: bytes, position: int) -> int:
        end = data.find(b"\n", position)
        if end < 0:
            event.add(data[position:])
            return len(data)
        event.add(data[position:end])
        self._end_event(event)
        return end + 1

    def _end_event(self, event: EventBuffer) -> None:
        self._event = None
        line = event.line()
        if not (line.startswith(b"{") and line.endswith(b"}")):
            # It will be rejected, and may be ordinary text that names the prefix, such as a line of a traceback.
            self._text(self._prefix + line + (b" [cut]" if event.oversized else b""))
        if self._mid_line:
            self._text(b"\n")
        for part in _split_joined(line):
            self._on_event(part)

    def _text(self, text: bytes) -> None:
        if text:
            self._mid_line = not text.endswith(b"\n")
            self._on_text(text)


class FileSplitter:
    """For the events file, where every line that is not blank is an event."""

    def __init__(self, on_event: Sink) -> None:
        self._on_event = on_event
        self._event = EventBuffer()

    def feed(self, chunk: bytes) -> None:
        *ended, rest = chunk.split(b"\n")
        for piece in ended:
            self._event.add(piece)
            self.close()
        self._event.add(rest)

    def close(self) -> None:
        line, self._event = self._event.line().removeprefix(codecs.BOM_UTF8).strip(), EventBuffer()
        if prefix := _PREFIX.match(line):
            line = line[prefix.end() :]
        if line:
            self._on_event(line)


class EventBuffer:
    """Collects one event line. A very long one loses its large fields as it streams past, and keeps its result."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._fields: _SmallFields | None = None
        self._most = MAX_LINE_BYTES

    @property
    def oversized(self) -> bool:
        return self._fields is not None

    def add(self, piece: bytes) -> None:
        if self._fields:
            self._fields.scan(piece)
            return
        self._head += piece
        if len(self._head) > self._most == MAX_LINE_BYTES and may_hold_file(self._head):
            self._most = MAX_LINE_BYTES_WITH_MEDIA
        if len(self._head) > self._most:
            self._fields = _SmallFields()
            self._fields.scan(bytes(self._head))
            del self._head[EXCERPT_BYTES:]

    def line(self) -> bytes:
        if self._fields and self._fields.complete:
            # Ingestion marks a dropped trace by the size of the line, so the line stays above that size.
            return (b"{" + b",".join(self._fields.kept)).ljust(MAX_EVENT_BYTES) + b"}"
        return bytes(self._head).strip()


class _SmallFields:
    """Finds the top-level fields of a JSON object without parsing their values."""

    def __init__(self) -> None:
        self.kept: list[bytes] = []
        self.complete = False
        self._bytes_left = MAX_LINE_BYTES
        self._field = bytearray()
        self._depth = 0
        self._in_string = False
        self._escape = b""
        self._ended = False

    def scan(self, piece: bytes) -> None:
        data, self._escape, position = self._escape + piece, b"", 0
        while position < len(data) and not self._ended:
            step = self._scan_string if self._in_string else self._scan_structure
            position = step(data, position)

    def _scan_string(self, data: bytes, position: int) -> int:
        body = _STRING_BODY.match(data, position)
        end = body.end() if body else position
        self._keep(data[position:end])
        if data[end : end + 1] == b'"':
            self._keep(b'"')
            self._in_string = False
        elif end + 1 < len(data):
            return end
        else:
            self._escape = data[end:]
        return end + 1

    def _scan_structure(self, data: bytes, position: int) -> int:
        found = _STRUCTURE.search(data, position)
        before = data[position : found.start() if found else len(data)]
        mark = found.group() if found else b""
        if self._depth == 0:
            self._ended = bool(before.strip()) or mark not in (b"{", b"")
            self._depth = len(mark)
        elif self._depth == 1 and mark in (b",", b"}"):
            self._keep(before)
            self._end_field()
            self.complete = self._ended = mark == b"}"
        else:
            self._keep(before + mark)
            self._in_string = mark == b'"'
            self._depth += (mark in (b"{", b"[")) - (mark in (b"}", b"]"))
        return found.end() if found else len(data)

    def _keep(self, text: bytes) -> None:
        if len(self._field) <= MAX_FIELD_BYTES:
            self._field += text

    def _end_field(self) -> None:
        if len(self._field) <= min(MAX_FIELD_BYTES, self._bytes_left):
            self.kept.append(bytes(self._field))
            self._bytes_left -= len(self._field) + 1
        self._field.clear()


def _split_joined(line: bytes) -> list[bytes]:
    """Python's `print` writes the newline separately, so ranks that share a pipe can put two events on one line."""
    parts, start = [], 0
    for _, join in zip(range(MAX_JOINED_EVENTS), _JOINED.finditer(line)):
        if _is_json(part := line[start : join.start() + 1]):
            parts.append(part)
            start = join.end()
    return [*parts, line[start:]]


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return False
    return True
