"""Reads a trace as a conversation. A job may put any JSON in one, so whatever has no known shape is kept as JSON."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from runs.protocol.media import Part, is_media, mark_of, media_in

# The fields of a trace that make up its conversation, in order.
SPOKEN = ("input", "messages", "output", "verifier")
_MARK = re.compile(r"(\[(?:image|audio) [0-9a-f]{6,32}\])")
_REASONING = ("reasoning_content", "reasoning")


@dataclass(frozen=True)
class Call:
    id: str | None
    name: str
    # An object, unless the model wrote something else.
    arguments: Any


@dataclass(frozen=True)
class TraceMessage:
    # A message's role, or the name of the trace's field that it came from.
    role: str
    text: str
    calls: tuple[Call, ...] = ()
    # Of the call that a tool's message answers.
    call_id: str | None = None
    reward: float | None = None
    reasoning: str | None = None
    # The name of the agent that wrote it, if another agent called that one.
    subagent: str | None = None
    # Its images and audio. The text has a mark in the place of each.
    media: tuple[Part, ...] = ()

    @property
    def is_reply(self) -> bool:
        return self.role in ("assistant", "output")

    def pieces(self) -> list[str | list[Part]]:
        """Its text and its media in their order, with neighbouring media together."""
        by_mark = {mark_of(part): part for part in self.media}
        runs = (list(run) for _, run in groupby(filter(str.strip, _MARK.split(self.text)), by_mark.__contains__))
        return [[by_mark[mark] for mark in run] if run[0] in by_mark else "".join(run).strip("\n") for run in runs]


def conversation_in(trace: dict[str, Any]) -> list[TraceMessage]:
    """An input or output that only repeats one of the messages is left out."""
    parts = {name: _messages(name, trace[name]) for name in SPOKEN if name in trace}
    texts = {message.text for message in parts.get("messages", [])}
    return [
        message
        for name, part in parts.items()
        for message in part
        if name not in ("input", "output") or message.text not in texts
    ]


def opening_media(trace: dict[str, Any]) -> list[Part]:
    """What the model was shown before its first reply."""
    opening = takewhile(lambda message: not message.is_reply, conversation_in(trace))
    return list({part["sha256"]: part for message in opening for part in message.media}.values())


def has_marks(text: str) -> bool:
    return bool(_MARK.search(text))


def without_marks(text: str) -> str:
    """For a text that is shown beside its images and audio."""
    return _MARK.sub("", text).strip()


def with_short_marks(text: str) -> str:
    """For a list, where they only tell tasks apart."""
    return _MARK.sub(lambda mark: f"{mark[1][:13]}]", text)


def tools_in(trace: dict[str, Any]) -> list[dict[str, Any]]:
    """The definitions of the tools that the model was offered."""
    tools = trace.get("tools")
    return [tool for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _messages(name: str, value: Any) -> list[TraceMessage]:
    if isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value):
        return [_message(message) for message in value]
    media = tuple(media_in(value))
    return [TraceMessage(name, _text_of(value) if media else as_text(value), media=media)]


def _text_of(content: Any) -> str:
    return "\n\n".join(as_text(_part_text(part)) for part in (content if isinstance(content, list) else [content]))


def _part_text(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) and value.keys() == {"type", "text"} else _with_marks(value)


def _with_marks(value: Any) -> Any:
    if isinstance(value, dict):
        return mark_of(value) if is_media(value) else {name: _with_marks(item) for name, item in value.items()}
    return list(map(_with_marks, value)) if isinstance(value, list) else value


def _message(message: dict[str, Any]) -> TraceMessage:
    rest = {name: value for name, value in message.items() if name != "role" and value not in (None, [])}
    content = rest.pop("content", [])
    calls = _take_calls(rest)
    call_id, reward = _take(rest, "tool_call_id", str), _take(rest, "reward", int, float)
    reasoning = next(filter(None, (_take(rest, name, str) for name in _REASONING)), None)
    subagent = _take(rest, "subagent", str)
    parts = content if isinstance(content, list) else [content]
    parts = [*parts, rest] if rest else parts
    role, media = as_text(message["role"])[:100], tuple(media_in(parts))
    return TraceMessage(role, _text_of(parts), calls, call_id, reward, reasoning, subagent, media)


def _take(fields: dict[str, Any], name: str, *kinds: type) -> Any:
    return fields.pop(name) if type(fields.get(name)) in kinds else None


def _take_calls(fields: dict[str, Any]) -> tuple[Call, ...]:
    listed = fields.get("tool_calls")
    calls = [_call(each) for each in listed] if isinstance(listed, list) else [None]
    if None in calls:
        return ()
    del fields["tool_calls"]
    return tuple(filter(None, calls))


def _call(call: Any) -> Call | None:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return Call(call["id"] if isinstance(call.get("id"), str) else None, function["name"], arguments)
