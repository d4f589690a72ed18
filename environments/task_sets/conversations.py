"""Chat messages, in the shapes that datasets have them."""

import re
from contextlib import suppress
from itertools import takewhile
from typing import Any

from environments.episodes import Message
from environments.task_sets.table import BadRow, clean, quoted, structure_in, text_of
from heldout.media import kind_of_part

ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "model"), "assistant")
_WRITTEN_OUT = re.compile(r"""\[\s*\{\s*["'](?:role|content|from)["']""")


def is_conversation(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_WRITTEN_OUT.match(cell))
    return isinstance(cell, list) and bool(cell) and all(isinstance(each, dict) for each in cell)


def conversation_in(cell: Any, has_tools: bool = False) -> list[Message] | None:
    """None when the cell is not a conversation. With tools, it ends at the first message that calls any."""
    if not is_conversation(cell):
        return None
    if isinstance(cell := structure_in(cell), str) or not is_conversation(cell):
        raise BadRow("has chat messages that are not valid JSON")
    messages: list[Message] = []
    for fields in map(_fields, cell):
        if has_tools and (calls := _calls(fields)):
            return [*messages, Message(role="assistant", content=calls)]
        messages.append(_message(fields))
    return messages


def before_calls(cell: Any) -> Any:
    """A cell without what follows a conversation's first call, which the model is never shown."""
    if not (is_conversation(cell) and isinstance(listed := structure_in(cell), list) and is_conversation(listed)):
        return cell
    return list(takewhile(lambda each: not _calls(_fields(each)), listed))


def _fields(message: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).casefold(): value for key, value in message.items()}


def _calls(fields: dict[str, Any]) -> str:
    calls, content = fields.get("tool_calls") or fields.get("function_call"), fields.get("content", fields.get("value"))
    named = fields.get("role") or fields.get("from")
    if not calls and (named == "function_call" or (named in ("assistant", "gpt") and "<tool_call>" in str(content))):
        calls = content
    return text_of(calls)


def last_reply(cell: Any) -> str:
    """Empty unless the cell is a conversation that ends with the assistant."""
    with suppress(BadRow):
        if (messages := conversation_in(cell)) and messages[-1]["role"] == "assistant":
            return str(messages[-1]["content"])
    return ""


def media_parts_in(cell: Any) -> list[dict[str, Any]]:
    """Of a conversation. Its text has a mark such as <image> in the place of each."""
    if not (is_conversation(cell) and isinstance(listed := structure_in(cell), list) and is_conversation(listed)):
        return []
    contents = (fields.get("content", fields.get("value")) for fields in map(_fields, listed))
    return [part for content in contents if isinstance(content, list) for part in content if kind_of_part(part)]


def _text_or_mark(part: Any) -> str:
    if kind := kind_of_part(part):
        return f"<{kind}>"
    return str(part.get("text") or "") if isinstance(part, dict) else ""


def _message(fields: dict[str, Any]) -> Message:
    named = str(fields.get("role") or fields.get("from") or "").strip().casefold()
    if fields.get("tool_calls") or named in ("tool", "function"):
        raise BadRow("has a tool call, and no column that lists the tools")
    if named not in ROLES:
        raise BadRow(f"has a message whose role is {quoted(named)}, and not system, user or assistant")
    content = fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(texts := list(map(_text_or_mark, content))):
        content = "\n".join(texts)
    if not isinstance(content, str | int | float):
        raise BadRow(f"has a {ROLES[named]} message whose content is not text")
    return Message(role=ROLES[named], content=clean(str(content)))
