"""Cuts a request's body into events without parsing them, so that one that cannot be parsed costs only itself."""

import re
from contextlib import suppress

import msgspec

_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{},]', re.DOTALL)
_DEPTH = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_ELEMENTS = msgspec.json.Decoder(list[msgspec.Raw])
# The decoder cannot stop early, so a body that could hold more elements than this would cost it too much memory.
_MOST_COMMAS = 1_000_000
NOT_AN_ARRAY = "The body must be a JSON array of events."
UNBALANCED = "The body is not one whole JSON array: its brackets or quotes do not match."


def array_elements(body: bytes, most: int) -> list[bytes]:
    """The text of each element. It stops early once there are more than `most`."""
    body = body.removeprefix(b"\xef\xbb\xbf").strip()
    if not body.startswith(b"["):
        raise ValueError(NOT_AN_ARRAY)
    if len(body) <= 2 * _MOST_COMMAS or body.count(b",") <= _MOST_COMMAS:
        with suppress(ValueError, RecursionError):
            return list(map(bytes, _ELEMENTS.decode(body)[: most + 1]))
    return _cut_at_commas(body, most)


def _cut_at_commas(body: bytes, most: int) -> list[bytes]:
    """Slower, but it needs only brackets and quotes to match, so it takes NaN and elements that are not JSON."""
    elements, start, depth = [], 1, 0
    for token in _TOKEN.finditer(body):
        mark = body[token.start()]
        depth += _DEPTH.get(mark, 0)
        if depth == 0 or (depth == 1 and mark == ord(",")):
            if element := body[start : token.start()].strip():
                elements.append(element)
            start = token.end()
        if depth == 0 or len(elements) > most:
            break
    if len(elements) <= most and (depth or start != len(body) or not body.endswith(b"]")):
        raise ValueError(UNBALANCED)
    return elements
