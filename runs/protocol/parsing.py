"""From the bytes that a job sent to a valid event, or to the cause of its rejection."""

import json
from typing import Annotated

import msgspec
from pydantic import Field, TypeAdapter, ValidationError

from runs.protocol.events import Event, EventError, PlainMetric
from runs.protocol.text import MAX_DEPTH, storable

_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
_BACKSLASH = ord("\\")
_CONTAINERS = frozenset((list, dict))
_PLAIN_METRIC = msgspec.json.Decoder(PlainMetric).decode


def parse_quickly(raw: object) -> Event | PlainMetric:
    """As `parse_event`, for a caller that only reads the fields."""
    if type(raw) is bytes and raw.find(b'"metric"') > 0 and _BACKSLASH not in raw:
        try:
            return _PLAIN_METRIC(raw)
        except ValueError:
            pass
    return parse_event(raw)


def parse_event(raw: object) -> Event:
    """Validate one event, given as the bytes of its JSON or already decoded."""
    try:
        body = _decode(raw) if isinstance(raw, bytes) else storable(raw)
    except RecursionError:
        raise EventError("The event is nested too deeply.") from None
    if not isinstance(body, dict):
        raise EventError("An event must be a JSON object.")
    if None in body.values():
        body = {name: value for name, value in body.items() if value is not None}
    try:
        return _EVENT.validator.validate_python(body)
    except ValidationError as error:
        raise EventError(_describe(error)) from None


def _decode(line: bytes) -> object:
    try:
        # Several times as fast, and it refuses all that Postgres does except NUL and great depth.
        body = msgspec.json.decode(line)
        return body if _is_storable(body, line) else storable(body)
    except ValueError:
        pass
    try:
        return storable(json.loads(line.decode(errors="replace"), strict=False))
    except ValueError as error:
        raise EventError(f"Not JSON: {error}.") from None


def _is_storable(body: object, line: bytes) -> bool:
    if isinstance(body, dict) and _CONTAINERS.isdisjoint(map(type, body.values())):
        return "\0" not in "".join([*body, *[value for value in body.values() if type(value) is str]])
    return b"\\u0000" not in line and line.count(b"[") + line.count(b"{") <= MAX_DEPTH


def _describe(error: ValidationError) -> str:
    problem = error.errors(include_url=False)[0]
    if problem["type"].startswith("union_tag"):
        return "kind: must be 'task_started', 'task_completed' or 'metric'."
    field = ".".join(str(part)[:80] for part in problem["loc"][1:])
    if problem["type"] == "missing":
        return f"{field}: is required."
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{field}: {cause}; got {repr(problem['input'])[:80]}."
