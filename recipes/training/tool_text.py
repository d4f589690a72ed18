"""Tools as plain text, for chat templates that do not know them. It is the form that Hermes and Qwen models use."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Json = Mapping[str, Any]

INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n"
    'To call one, write:\n<tool_call>\n{{"name": NAME, "arguments": {{...}}}}\n</tool_call>'
)
_CALL = re.compile(r"\n?<tool_call>(.*?)</tool_call>", re.DOTALL)


def with_tools_as_text(messages: Sequence[Json], tools: Sequence[Json]) -> list[dict[str, str]]:
    """Only the roles system, user and assistant, and nothing but `content`."""
    plain: list[dict[str, str]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            parts = [message["content"], *map(_call_text, message.get("tool_calls") or ())]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, parts))})
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        # Many templates insist that user and assistant take turns.
        if before.get("role") == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if not tools:
        return plain
    listed = INSTRUCTIONS.format(tools="\n".join(_json(tool.get("function", tool)) for tool in tools))
    system = plain.pop(0)["content"] if plain and plain[0]["role"] == "system" else ""
    return [{"role": "system", "content": f"{system}\n\n{listed}".lstrip()}, *plain]


def read_tool_calls(reply: str) -> tuple[str, list[Json]]:
    """The rest of the text, and each call's name and arguments. A call that cannot be read stays in the text."""
    calls = []

    def take(match: re.Match[str]) -> str:
        try:
            function = json.loads(match[1], strict=False)
        except (ValueError, RecursionError):
            return match[0]
        if not is_call(function):
            return match[0]
        calls.append(function)
        return ""

    return _CALL.sub(take, reply), calls


def is_call(function: object) -> bool:
    return (
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("arguments", {}), dict)
    )


def _call_text(call: Json) -> str:
    function = call["function"]
    return f"<tool_call>\n{_json({'name': function['name'], 'arguments': function['arguments']})}\n</tool_call>"


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
