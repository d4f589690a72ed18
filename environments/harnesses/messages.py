"""Reduces the messages that harnesses send to one plain shape."""

import json
from collections import Counter
from collections.abc import Iterable

from environments.harnesses.engine import Json
from runs.protocol.text import storable


def plain(message: Json) -> Json:
    role = message.get("role")
    result: Json = {"role": "system" if role == "developer" else role, "content": _text(message.get("content"))}
    if calls := message.get("tool_calls"):
        result["tool_calls"] = [_call(call) for call in calls]
    if answered := message.get("tool_call_id"):
        result["tool_call_id"] = answered
    # A command's output may hold half a surrogate pair, which no tokenizer takes.
    return dict(storable(result))


def _text(content: object) -> str:
    if not isinstance(content, list):
        return "" if content is None else str(content)
    # The model reads only text, so it is told what it cannot see.
    return "\n".join(
        str(part.get("text", f"[{part.get('type')}]")) if isinstance(part, dict) else str(part) for part in content
    )


def _call(call: Json) -> Json:
    function = call.get("function") or {}
    arguments = function.get("arguments", "{}")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call.get("id", ""), "type": "function", "function": {"name": function.get("name"), "arguments": text}}


def transcript(turns: Iterable[tuple[list[Json], Json]]) -> list[Json]:
    """From each call's request and reply: every reply, after whatever was new in its request.

    The last request alone would not do, because harnesses drop and summarise earlier turns.
    """
    messages: list[Json] = []
    seen: Counter[str] = Counter()
    for request, reply in turns:
        here: Counter[str] = Counter()
        for message in request:
            here[key := json.dumps(message)] += 1
            if message["role"] != "assistant" and here[key] > seen[key]:
                messages.append(message)
        seen |= here
        messages.append(reply)
    return messages
