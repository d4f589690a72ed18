"""From the bytes that a job sent to a valid event, or to the cause of its rejection."""

import json
import re
from contextlib import suppress
from typing import Annotated

import msgspec
from pydantic import Field, TypeAdapter, ValidationError

from runs.protocol.events import MAX_MESSAGE_CHARACTERS, Event, EventError
from runs.protocol.text import MAX_DEPTH, storable

_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
_KIND, _PHASE = (re.compile(rb"""["']%s["']\s*:\s*["'](\w*)["']""" % name) for name in (b"kind", b"phase"))
_OUTCOME = re.compile(rb"""["']outcome["']""")
_RESULT_WORDS = re.compile(rb'task_completed|task_id|outcome|baseline|evaluation|"lost"')
_TORN = re.compile(rb'\{\s*(".*(?<!}))?\Z|\0', re.DOTALL)


def may_be_held_out_result(line: bytes) -> bool:
    """Whether a rejected event could have been a result of the baseline or the evaluation. It need not be JSON."""
    line, kinds, phases = line.strip(), set(_KIND.findall(line)), _PHASE.findall(line)
    if kinds and kinds <= {b"metric", b"task_started"} and not _OUTCOME.search(line):
        return False
    if phases and all(phase.startswith((b"train", b"val")) for phase in phases):
        return False
    # A shell's `set -x` shows the command that prints an event, and then the event itself comes.
    return not line.endswith(b"}'") and bool(_RESULT_WORDS.search(line) or _TORN.match(line))


def parse_event(raw: object) -> Event:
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
        return "kind: must be 'task_started', 'task_completed' or 'metric'."
    field = ".".join(str(part)[:80] for part in problem["loc"][1:])
    if problem["type"] == "missing":
        return f"{field}: is required."
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{field}: {cause}; got {repr(problem['input'])[:80]}."
