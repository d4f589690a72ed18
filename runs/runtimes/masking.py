"""Finds the values of secrets in text, events and files, and replaces them with a mask."""

import base64
import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

MASK = b"[secret]"
# A shorter part of a secret, such as one of its lines, would match ordinary text.
MIN_PART_BYTES = 16
# Windows tools write UTF-16, and NumPy saves its strings as UTF-32.
_WIDE_ENCODINGS = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
# All but the printable characters that JSON spells either as they are or as a `_PRINTABLE_ESCAPE`.
_NOT_PLAIN = re.compile(rb'[^ -~]|["\\/]')
_PRINTABLE_ESCAPE = re.compile(rb"\\u00[2-7]")


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        values = [secret.strip() for secret in secrets]
        texts = {text for value in values for text in _spellings(value)}
        narrow = {text.encode() for text in texts}.union(*(_in_base64(value.encode()) for value in values))
        # Without the outer NULs, ASCII text is the same in both byte orders, which halves the searches.
        wide = {text.encode(encoding).strip(b"\0") for text in texts for encoding in _WIDE_ENCODINGS} - {b""}
        self._forms = sorted(narrow | wide, key=len, reverse=True)
        self.longest = max(map(len, self._forms), default=0)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms)))
        # Events are UTF-8. A wide form's longest plain part is one letter, which nearly every event has.
        self._plain_parts = {max(_NOT_PLAIN.split(form), key=len) for form in narrow}

    def text(self, data: bytes) -> bytes:
        return self._pattern.sub(MASK, data) if self.found_in(data) else data

    def sentence(self, text: str) -> str:
        return self.text(text.encode(errors="surrogatepass")).decode(errors="replace")

    def event(self, line: bytes) -> bytes:
        """JSON can spell any character as an escape, so the strings are decoded and masked one by one."""
        if not self._forms or not self._may_be_in(line):
            return line
        try:
            masked = self._value(json.loads(line.decode(errors="replace"), strict=False))
        except (ValueError, RecursionError):
            return self.text(line)
        # The size decides whether the trace is kept, so it must not shrink.
        text = json.dumps(masked, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace").ljust(len(line))

    def events(self, lines: list[bytes]) -> list[bytes]:
        whole = b"\n".join(lines)
        if any(part in whole for part in self._plain_parts):
            return [self.event(line) for line in lines]
        return [self.event(line) if _PRINTABLE_ESCAPE.search(line) else line for line in lines]

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """The masked text that can be written now, and the end that must wait because it may begin a secret."""
        held = min((_unfinished_at(data, form) for form in self._forms), default=len(data))
        if held < len(data):
            for found in self._pattern.finditer(data):
                if found.start() < held < found.end():
                    held = found.start()
        return self.text(data[:held]), data[held:]

    def found_in(self, data: bytes) -> bool:
        return any(form in data for form in self._forms)

    def _may_be_in(self, line: bytes) -> bool:
        """False only if no string of this JSON can hold a secret, however it is escaped."""
        return any(part in line for part in self._plain_parts) or bool(_PRINTABLE_ESCAPE.search(line))

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            encoded = value.encode(errors="surrogatepass")
            return self._pattern.sub(MASK, encoded).decode(errors="surrogatepass")
        if isinstance(value, dict):
            return {self._value(key): self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        return value


def _spellings(value: str) -> set[str]:
    """As given, and as JSON (once or twice), Python's `repr`, a URL and a terminal write it."""
    escaped = {json.dumps(value, ensure_ascii=ascii_only)[1:-1] for ascii_only in (True, False)}
    escaped |= {form.replace("/", "\\/") for form in escaped}
    forms = {value, repr(value)[1:-1], quote(value, safe=""), *escaped, *(json.dumps(form)[1:-1] for form in escaped)}
    lines = {line.strip() for line in value.splitlines() if len(line.strip()) >= MIN_PART_BYTES}
    return {*forms, *lines, value.replace("\n", "\r\n")} - {""}


def _in_base64(value: bytes) -> set[bytes]:
    """Inside a longer text, as in a Basic header, it can begin at any place in a group of three bytes."""
    middles = (value[skipped : len(value) - (len(value) - skipped) % 3] for skipped in range(3))
    return {form for form in map(base64.b64encode, middles) if len(form) >= MIN_PART_BYTES}


def _unfinished_at(data: bytes, form: bytes) -> int:
    start = data.find(form[:1], max(0, len(data) - len(form) + 1))
    while start >= 0 and not form.startswith(data[start:]):
        start = data.find(form[:1], start + 1)
    return start if start >= 0 else len(data)
