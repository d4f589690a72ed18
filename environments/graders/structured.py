"""Reads JSON and tool calls from a reply, and compares them field by field."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from environments.graders.grade import GraderFailed
from environments.graders.spec import JsonPart, ToolCallPart

MAX_DEPTH = 50
_OPENING = re.compile(r'\{\s*["}]|\[')
# Python reads NaN and Infinity, which JSON does not have. `int` refuses them.
_DECODER = json.JSONDecoder(parse_constant=int)
_NAMED = re.compile(r"""\{\s*["']name["']""")
_ARGUMENTS = ("arguments", "parameters", "args", "input")

Call = dict[str, Any]


def values_in(text: str) -> Iterator[Any]:
    """The outermost objects and lists. What could be read of a broken one is passed over, and not taken for a value."""
    at = 0
    while opening := _OPENING.search(text, at):
        try:
            value, at = _DECODER.raw_decode(text, opening.start())
        except json.JSONDecodeError as error:
            at = max(error.pos, opening.end())
        except (ValueError, RecursionError):
            return
        else:
            yield value


def structure_of(expected: str) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(value := _DECODER.decode(expected), dict | list):
            return value
    return None


def json_in(answer: str, expected: str) -> str | None:
    """The last value of the expected one's type."""
    kind = type(structure_of(expected))
    found = [value for value in values_in(answer) if isinstance(value, kind)]
    return json.dumps(found[-1], ensure_ascii=False) if found else None


def json_score(answer: str, expected: str, part: JsonPart) -> float:
    """The share of the fields, of either side, on which the two agree."""
    if (wanted := structure_of(expected)) is None:
        raise GraderFailed("The expected answer is not a JSON object or list.")
    given = structure_of(json_in(answer, expected) or "")
    if given is None:
        return 0.0
    theirs, ours = (dict(_fields(each, part.ignore_case)) for each in (wanted, given))
    paths = theirs.keys() | ours.keys()
    if part.fields:
        chosen = [name.split(".") for name in part.fields]
        paths = {path for path in paths if any(list(map(str, path[: len(each)])) == each for each in chosen)}
        if not paths & theirs.keys():
            raise GraderFailed(f"The expected answer has none of the fields {', '.join(part.fields)}.")
    return sum(theirs.get(path) == ours.get(path) for path in paths) / len(paths)


def _fields(value: Any, ignore_case: bool, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each plain value with its path. 1 is 1.0, and neither is true or "1"."""
    if isinstance(value, dict | list) and value and len(path) < MAX_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(item, ignore_case, (*path, key))
    elif isinstance(value, str):
        yield path, ("text", value.strip().casefold() if ignore_case else value.strip())
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path, ("number", value)
    else:
        yield path, ("other", json.dumps(value))


def calls_of(value: Any) -> list[Call] | None:
    """As OpenAI, Hermes, Llama and xLAM write them. None if the value is something else."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        call = item.get("function", item) if isinstance(item, dict) else None
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            return None
        if not (keys := [key for key in _ARGUMENTS if key in call]):
            return None
        arguments = call[keys[0]] or {}
        # Arguments that do not parse stay text, and so equal none that are expected.
        parsed = structure_of(arguments) if isinstance(arguments, str) else None
        calls.append({"name": call["name"], "arguments": arguments if parsed is None else parsed})
    return calls


def expected_calls(expected: str) -> list[Call] | None:
    """An empty list where the right reply calls nothing."""
    return calls_of(structure_of(expected))


def calls_in(answer: str) -> str | None:
    """As a JSON list. None if a call cannot be read: that is neither a right call nor a reply with no call."""
    calls = [call for value in values_in(answer) for call in calls_of(value) or ()]
    is_broken = answer.count("<tool_call>") > len(calls) or (not calls and _NAMED.search(answer))
    return None if is_broken else json.dumps(calls, ensure_ascii=False)


def same_calls(answer: str, expected: str, part: ToolCallPart) -> bool:
    if (wanted := expected_calls(expected)) is None:
        raise GraderFailed(
            'The expected answer is not a call such as {"name": "f", "arguments": {}}, or a list of them.'
        )
    if (given := calls_in(answer)) is None:
        return False
    theirs, ours = (
        [(call["name"], frozenset(_fields(call["arguments"], part.ignore_case))) for call in calls]
        for calls in (wanted, json.loads(given))
    )
    return theirs == ours if part.in_order else Counter(theirs) == Counter(ours)
