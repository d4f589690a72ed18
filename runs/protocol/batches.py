"""Cuts a request's body into events without parsing them, so that one that cannot be parsed costs only itself."""

import re

_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{},]', re.DOTALL)
_DEPTH = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
NOT_AN_ARRAY = "The body must be a JSON array of events."
UNBALANCED = "The body is not one whole JSON array: its brackets or quotes do not match."


def array_elements(body: bytes, most: int) -> list[bytes]:
    """The text of each element, which need not be JSON. It stops early once there are more than `most`."""
    body = body.removeprefix(b"\xef\xbb\xbf").strip()
    if not body.startswith(b"["):
        raise ValueError(NOT_AN_ARRAY)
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
