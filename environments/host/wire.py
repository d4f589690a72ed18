"""What crosses between a host process and its client: one JSON object a line."""

import json
from dataclasses import asdict, replace
from typing import Any

from environments import media
from environments.episodes import EnvironmentFailure, Judgement, Message, Split, Task, Traits, Turn
from runs.protocol.text import MAX_REWARD, storable_text
from runs.protocol.vocabulary import Outcome

MAX_LINE_BYTES = 64 * 1024 * 1024


def encode(value: Any) -> bytes:
    return json.dumps(value, default=asdict).encode() + b"\n"


def task_from(fields: dict[str, Any]) -> Task:
    if not all(isinstance(fields[name], str) for name in ("prompt", "expected", "state")):
        raise ValueError("a task's prompt, expected answer and state must be text")
    messages = fields["messages"] and [_with_parts(message) for message in fields["messages"]]
    return replace(Task(**fields), messages=messages, split=fields["split"] and Split(fields["split"]))


def traits_from(fields: dict[str, Any]) -> Traits:
    traits = replace(Traits(**fields), readable=tuple(fields["readable"]))
    if traits.concurrency < 1 or traits.timeout_seconds <= 0 or (traits.capacity is not None and traits.capacity < 1):
        raise EnvironmentFailure("An adapter's concurrency, capacity and timeout must be above zero.")
    return traits


def response_from(fields: dict[str, Any]) -> Turn | Judgement:
    """Raises if an adapter broke the interface, so that nothing malformed becomes a reward."""
    if "outcome" not in fields:
        return _turn_from(fields)
    outcome, answer, last = Outcome(fields["outcome"]), fields["answer"], fields["last_turn"]
    reward = None if outcome is Outcome.ERROR else _reward_from(fields["reward"])
    if reward is None and outcome is not Outcome.ERROR:
        raise ValueError("it ended the episode without a reward")
    answer = None if answer is None else str(answer)
    judgement = Judgement(outcome, reward, answer, str(fields["reason"]), last and _turn_from(last))
    return replace(judgement, final=fields["final"], parts=dict(fields["parts"]))


def _with_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": media.content_of(content)} if isinstance(content, list) else message


def messages_from(messages: list[Message]) -> list[Message]:
    if not all(isinstance(message["role"], str) and isinstance(message["content"], str | list) for message in messages):
        raise ValueError("a message's role must be text, and its content text or a list of parts")
    # No tokenizer takes half of a surrogate pair, which a web page may well hold.
    return [
        each | {"content": storable_text(each["content"])} if isinstance(each["content"], str) else _with_parts(each)
        for each in messages
    ]


def _turn_from(fields: dict[str, Any]) -> Turn:
    messages, tools = messages_from(fields["messages"]), fields["tools"] and list(fields["tools"])
    return Turn(messages, _reward_from(fields["reward"]), fresh=bool(fields["fresh"]), tools=tools)


def _reward_from(reward: object) -> float | None:
    if reward is None:
        return None
    if not (isinstance(reward, int | float) and abs(reward) <= MAX_REWARD):
        raise ValueError(f"its reward is not a finite number: {reward!r:.80}")
    return float(reward)
