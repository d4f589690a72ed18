"""An endpoint as the player of an environment's episodes. Its rollouts have messages, and no tokens to train on."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from environments.episodes import Message, Reply, Tool
from recipes.definition import Prompt
from runs.protocol.endpoints import CONCURRENCY, ChatFailed, ChatReply, ChatRequest, chat
from training.episodes import Conversation, NoReply
from training.rollouts import Group, Rollout

_requests = ThreadPoolExecutor(CONCURRENCY)


@dataclass(frozen=True)
class EndpointPolicy:
    # `endpoint:NAME`, which must be in the run's `RunSpec.endpoints`.
    model: str
    prompt: Prompt
    # Its replies so far, in a list for each attempt.
    served: list[list[ChatReply]] = field(default_factory=list)

    def conversation(self, messages: list[Message], tools: list[Tool], group: Group) -> Conversation:
        opening: list[Any] = messages
        request = ChatRequest(
            messages=opening, tools=tools, max_tokens=self.prompt.max_new_tokens, temperature=group.temperature
        )
        self.served.append([])
        return _Conversation(self.model, request, self.served[-1])


@dataclass
class _Conversation:
    model: str
    request: ChatRequest
    replies: list[ChatReply]
    # Its context is not known. A server refuses what does not fit, which makes the attempt an error.
    no_room: str | None = None

    async def reply(self, seed: str) -> Reply:
        try:
            said = await asyncio.get_running_loop().run_in_executor(_requests, chat, self.model, self.request)
        except ChatFailed as failure:
            raise NoReply(str(failure)) from None
        self.replies.append(said)
        reply = Reply(said.text, said.truncated, said.tool_calls)
        self.hear([reply.message])
        return reply

    def hear(self, messages: list[Message]) -> None:
        self.request.messages += map(dict, messages)

    def add_to(self, rollout: Rollout) -> Rollout:
        return replace(rollout, served=self.replies)
