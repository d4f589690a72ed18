"""Reads the proxy's record of a rollout."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from environments.harnesses.engine import Json
from runs.protocol.text import storable


def plain(message: Json) -> Json:
    """A harness's message in one shape: a role, text and any tool calls."""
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


def _transcript(turns: Iterable[tuple[list[Json], Json]]) -> list[Json]:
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


@dataclass(frozen=True)
class Sequence:
    """Calls that continue each other token for token. The three lists run in step."""

    token_ids: list[int]
    # 1 where the model chose the token.
    loss_mask: list[int]
    logprobs: list[float]
    # Its last call's messages and the reply to them.
    messages: list[Json]
    tools: list[Json]
    # How many of the last replies in `messages` are its own.
    replies: int


@dataclass(frozen=True)
class Capture:
    """What to train on and what to show. Side calls, such as for a title or a summary, are left out."""

    sequences: list[Sequence] = field(default_factory=list)
    messages: list[Json] = field(default_factory=list)
    truncated: bool = False
    # Why the record cannot be trusted, if it cannot.
    faults: list[str] = field(default_factory=list)


def capture_of(document: Json) -> Capture:
    turns = {turn["node_id"]: turn for turn in document["turns"]}
    paths = [path for path in document["sequences"] if path["role"] == "agent"]
    trained: set[str] = set()
    sequences = [_sequence(path, turns, trained) for path in paths]
    own = [turn for node, turn in turns.items() if node in trained]
    findings = [*document["validation"], *(finding for path in paths for finding in path["validation"])]
    return Capture(
        sequences=sequences,
        messages=_transcript(map(_exchange, own)),
        truncated=bool(own) and own[-1]["finish_reason"] == "length",
        faults=[finding for finding in findings if finding.startswith("[FATAL]")],
    )


def _sequence(path: Json, turns: dict[str, Json], trained: set[str]) -> Sequence:
    """Where a conversation forks, its beginning is in several sequences. It is trained on in the first."""
    mask, logprobs = list(path["loss_mask"]), list(path["logprobs"])
    for turn in (turns[node] for node in path["node_ids"] if node in trained):
        sampled = slice(turn["n_prompt"], turn["n_prompt"] + turn["n_sampled"])
        mask[sampled], logprobs[sampled] = [0] * turn["n_sampled"], [0.0] * turn["n_sampled"]
    replies = len(set(path["node_ids"]) - trained)
    trained.update(path["node_ids"])
    last = turns[path["node_ids"][-1]]
    request, reply = _exchange(last)
    return Sequence(path["input_ids"], mask, logprobs, [*request, reply], last["request_tools"] or [], replies)


def _exchange(turn: Json) -> tuple[list[Json], Json]:
    return [plain(message) for message in turn["request_messages"]], plain(turn["response_message"])
