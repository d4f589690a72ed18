"""Parses the bytes that a job sent into events, and fingerprints them so that a repeat is recognised."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Annotated

import msgspec
from pydantic import Field, TypeAdapter, ValidationError

from runs.protocol.events import MAX_MESSAGE_CHARACTERS, Event, EventError, MediaEvent, Metric, TaskEvent
from runs.protocol.text import MAX_DEPTH, storable

_EVENT: TypeAdapter[Event | MediaEvent] = TypeAdapter(Annotated[Event | MediaEvent, Field(discriminator="kind")])
_KIND, _PHASE = (re.compile(rb"""["']%s["']\s*:\s*["'](\w*)["']""" % name) for name in (b"kind", b"phase"))
_OUTCOME = re.compile(rb"""["']outcome["']""")
_RESULT_WORDS = re.compile(rb'task_completed|task_id|outcome|baseline|evaluation|"lost"')
_TORN = re.compile(rb'\{\s*(".*(?<!}))?\Z|\0', re.DOTALL)

_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{},]', re.DOTALL)
_DEPTH = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_ELEMENTS = msgspec.json.Decoder(list[msgspec.Raw])
# The decoder cannot stop early, so a body that could hold more elements than this would cost it too much memory.
_MOST_COMMAS = 1_000_000
NOT_AN_ARRAY = "The body must be a JSON array of events."
UNBALANCED = "The body is not one whole JSON array: its brackets or quotes do not match."

_LATER_FIELDS = ("usage", "tools", "environment", "reward_parts")
_PACKED = msgspec.msgpack.Encoder(enc_hook=vars, order="deterministic").encode
_SORTED_JSON = json.JSONEncoder(sort_keys=True, check_circular=False, default=vars).encode


def may_be_held_out_result(line: bytes) -> bool:
    """Whether a rejected event could have been a result of the baseline or the evaluation. It need not be JSON."""
    line, kinds, phases = line.strip(), set(_KIND.findall(line)), _PHASE.findall(line)
    if kinds and kinds <= {b"media", b"metric", b"task_started"} and not _OUTCOME.search(line):
        return False
    if phases and all(phase.startswith((b"train", b"val")) for phase in phases):
        return False
    # A shell's `set -x` shows the command that prints an event, and then the event itself comes.
    return not line.endswith(b"}'") and bool(_RESULT_WORDS.search(line) or _TORN.match(line))


def parse_event(raw: object) -> Event | MediaEvent:
    """Validate one event, given as the bytes of its JSON or already decoded."""
    try:
        body = _decode(raw) if isinstance(raw, bytes) else storable(raw)
    except RecursionError:
        raise EventError("The event is nested too deeply.") from None
    if not isinstance(body, dict):
        raise EventError("An event must be a JSON object.")
    if body.get("kind") == "lost":
        raise EventError(str(body.get("message"))[:MAX_MESSAGE_CHARACTERS])
    if None in body.values():
        body = {name: value for name, value in body.items() if value is not None}
    try:
        return _EVENT.validate_python(body)
    except ValidationError as error:
        raise EventError(_describe(error)) from None


def _decode(line: bytes) -> object:
    # Strict JSON with no NUL and little depth can be stored as it is, and nearly every line is that.
    if b"\\u0000" not in line and line.count(b"[") + line.count(b"{") <= MAX_DEPTH:
        with suppress(ValueError):
            return msgspec.json.decode(line)
    try:
        return storable(json.loads(line.decode(errors="replace"), strict=False))
    except ValueError as error:
        raise EventError(f"Not JSON: {error}.") from None


def _describe(error: ValidationError) -> str:
    problem = error.errors(include_url=False)[0]
    if problem["type"].startswith("union_tag"):
        return "kind: must be 'task_started', 'task_completed', 'metric' or 'media'."
    field = ".".join(str(part)[:80] for part in problem["loc"][1:])
    if problem["type"] == "missing":
        return f"{field}: is required."
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{field}: {cause}; got {repr(problem['input'])[:80]}."


def array_elements(body: bytes, most: int) -> list[bytes]:
    """The text of each element, unparsed, so that a bad one does not fail the rest. Stops once past `most`."""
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


def fingerprint(event: TaskEvent) -> bytes:
    """Equal for a repeat that agrees, whatever its spacing or key order. Stored rows depend on it.

    It hashes MessagePack, which is faster than JSON because it need not escape text.
    """
    try:
        packed = _PACKED({name: value for name, value in vars(event).items() if value is not None})
    except OverflowError:  # It has no integers beyond 64 bits.
        return json_fingerprint(event)
    return hashlib.blake2b(packed, digest_size=16).digest()


def agrees(event: TaskEvent, stored: bytes) -> bool:
    """An event sent before an upgrade and again after it is still a duplicate."""
    return stored == fingerprint(event) or stored == json_fingerprint(event)


def metric_content(event: Metric) -> bytes:
    return _PACKED((event.values, event.step, event.phase, event.source, event.event_id))


def json_fingerprint(event: TaskEvent | Metric) -> bytes:
    """What earlier versions stored for every event."""
    content = {name: value for name, value in vars(event).items() if name != "wall_time"}
    if "tools" in content:
        content = {name: value for name, value in content.items() if value is not None or name not in _LATER_FIELDS}
    return hashlib.blake2b(_SORTED_JSON(content).encode(), digest_size=16).digest()
