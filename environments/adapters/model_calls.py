"""Turns a library's own loop, which calls a model, into an episode: each of its calls is a turn.

The job then samples as it does for any episode. So it trains on the very tokens that it sampled, and the environment
check, Try it and endpoints all work, with no model behind an address.
"""

import asyncio
import json
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

from environments.episodes import EnvironmentFailure, Episode, Judgement, Message, Reply, Tool, Turn
from runs.protocol.vocabulary import Outcome

T = TypeVar("T")
Json = dict[str, Any]

CUT_OFF = "The reply was cut off at the token limit."
PREFILLED = "The environment writes the start of the model's reply itself, which Heldout does not support."

_making_loop = threading.Lock()


class NoMoreTurns(Exception):
    """The model gives no further reply. The library's loop is to end, and to score what it has."""


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The one on which the library runs all of its episodes."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def begin(work: Coroutine[Any, Any, T]) -> Future[T]:
    # The first episodes start side by side, and `cache` alone would give each a loop.
    with _making_loop:
        return asyncio.run_coroutine_threadsafe(work, _event_loop())


@dataclass(frozen=True)
class _Call:
    messages: list[Message]
    tools: list[Tool]
    reply: Future[Reply] = field(default_factory=Future)


class LoopEpisode(Episode):
    """`play` runs the library's loop to its score, and passes each call of the model to `ask`."""

    def __init__(self, play: Callable[["LoopEpisode"], Coroutine[Any, Any, Judgement]]) -> None:
        self._play = play
        # Calls that the library makes at once are answered in turn.
        self._events: SimpleQueue[_Call | Future[Judgement]] = SimpleQueue()
        self._call: _Call | None = None
        self._has_stopped = False
        self._lock = threading.Lock()

    def ask(self, request: Json) -> Future[Reply]:
        """For a request as OpenAI's chat API has it. From any thread. The answer may be `NoMoreTurns`."""
        tools = [] if request.get("tool_choice") == "none" else request.get("tools") or []
        call, answer = _Call(list(map(_message, request["messages"])), list(map(_tool, tools))), Future[Reply]()

        def pass_on(said: Future[Reply]) -> None:
            if answer.set_running_or_notify_cancel():
                error = said.exception()
                answer.set_exception(error) if error else answer.set_result(_cut(said.result(), request.get("stop")))

        call.reply.add_done_callback(pass_on)
        with self._lock:
            if self._has_stopped:
                call.reply.set_exception(NoMoreTurns())
            else:
                self._events.put(call)
        return answer

    def start(self) -> list[Message]:
        begin(self._play(self)).add_done_callback(self._events.put)
        first = self._next()
        if isinstance(first, Judgement):
            raise EnvironmentFailure(f"The environment ended before it had asked the model. {first.reason}")
        return first.messages

    def tools(self) -> list[Tool]:
        return self._call.tools if self._call else []

    def step(self, reply: Reply) -> Turn | Judgement:
        call, self._call = self._call, None
        assert call is not None
        call.reply.set_result(reply)
        following = self._next()
        if isinstance(following, Judgement):
            return _failed(following, CUT_OFF) if reply.truncated else following
        known = len(call.messages) + 1
        goes_on = len(following.messages) > known and following.tools == call.tools
        if goes_on and _same([*call.messages, reply.message], following.messages[:known]):
            return Turn(following.messages[known:])
        return Turn(following.messages, fresh=True, tools=following.tools)

    def stop(self, reason: str) -> Judgement:
        self.close()
        while isinstance(event := self._events.get(), _Call):
            pass
        return _failed(event.result(), reason)

    def close(self) -> None:
        """The loop ends by itself, and so clears up as it always does."""
        with self._lock:
            self._has_stopped = True
            left = [self._call, *(self._events.get() for _ in range(self._events.qsize()))]
            self._call = None
        for event in left:
            if isinstance(event, _Call):
                event.reply.set_exception(NoMoreTurns())
            elif event:
                self._events.put(event)

    def _next(self) -> _Call | Judgement:
        if not isinstance(event := self._events.get(), _Call):
            return event.result()
        self._call = event
        if event.messages and event.messages[-1]["role"] == "assistant":
            raise EnvironmentFailure(PREFILLED)
        return event


def completion_of(reply: Reply) -> Json:
    """As OpenAI's chat API answers. The job counts the tokens, so none is counted here."""
    finish = "length" if reply.truncated else "tool_calls" if reply.tool_calls else "stop"
    choice = {"index": 0, "message": reply.message, "finish_reason": finish}
    usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
    return {
        "id": "reply",
        "object": "chat.completion",
        "created": 0,
        "model": "policy",
        "choices": [choice],
        "usage": usage,
    }


def judged(reward: float, pass_at: float | None, reason: str, answer: str | None = None) -> Judgement:
    outcome = Outcome.SCORED if pass_at is None else Outcome.PASSED if reward >= pass_at else Outcome.FAILED
    return Judgement(outcome, float(reward), answer, reason)


def _failed(judgement: Judgement, reason: str) -> Judgement:
    """It is paid what the library pays, and does not pass."""
    outcome = Outcome.FAILED if judgement.outcome is Outcome.PASSED else judgement.outcome
    return replace(judgement, outcome=outcome, reason=f"{reason} {judgement.reason}")


def _cut(reply: Reply, stop: str | list[str] | None) -> Reply:
    """As a server would have ended it."""
    ends = [reply.text.find(text) for text in ([stop] if isinstance(stop, str) else stop or ()) if text in reply.text]
    return Reply(reply.text[: min(ends)]) if ends else reply


def _message(given: Json) -> Message:
    content = given.get("content") or ""
    if isinstance(content, list) and all(part.get("type") == "text" for part in content):
        content = "\n".join(part["text"] for part in content)
    message = Message(role="system" if given["role"] == "developer" else given["role"], content=content)
    if calls := given.get("tool_calls"):
        functions = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
        shaped: list[Any] = [
            {"id": call["id"], "type": "function", "function": function}
            for call, function in zip(calls, functions, strict=True)
        ]
        message["tool_calls"] = shaped
    if given.get("tool_call_id"):
        message["tool_call_id"] = given["tool_call_id"]
    return message


def _tool(given: Json) -> Tool:
    function = given["function"]
    return {"type": "function", "function": {key: function[key] for key in function if key != "strict"}}


def _same(ours: Sequence[Message], theirs: Sequence[Message]) -> bool:
    """A library may trim a reply, and write its calls' arguments anew."""
    return list(map(_gist, ours)) == list(map(_gist, theirs))


def _gist(message: Message) -> object:
    calls: list[object] = []
    for call in message.get("tool_calls", ()):
        arguments: object = call["function"]["arguments"]
        with suppress(ValueError, RecursionError):
            arguments = json.loads(call["function"]["arguments"])
        calls.append((call["function"]["name"], arguments))
    content = message["content"]
    return message["role"], content.strip() if isinstance(content, str) else content, calls
