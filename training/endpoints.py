"""An endpoint as the player of an environment's episodes. Its rollouts have messages, and no tokens to train on."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from environments import media
from environments.episodes import Message, Reply, Tool
from recipes.definition import Prompt
from runs.protocol.endpoints import CONCURRENCY, ChatFailed, ChatReply, ChatRequest, chat
from runs.protocol.media import with_media_after_tools
from runs.protocol.text import digest_of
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
    # Replies that have been paid for, which are not asked for again. New ones are added.
    bought: dict[str, ChatReply] | None = None

    def conversation(self, messages: list[Message], tools: list[Tool], group: Group) -> Conversation:
        request = ChatRequest(
            messages=[], tools=tools, max_tokens=self.prompt.max_new_tokens, temperature=group.temperature
        )
        self.served.append([])
        (conversation := _Conversation(self.model, request, self.served[-1], self.bought)).hear(messages)
        return conversation


@dataclass
class _Conversation:
    model: str
    request: ChatRequest
    replies: list[ChatReply]
    bought: dict[str, ChatReply] | None
    # Its context is not known. A server refuses what does not fit, which makes the attempt an error.
    no_room: str | None = None

    async def reply(self, seed: str) -> Reply:
        try:
            said = await asyncio.get_running_loop().run_in_executor(_requests, self._ask, seed)
        except (ChatFailed, media.MediaError) as failure:
            raise NoReply(str(failure)) from None
        self.replies.append(said)
        reply = Reply(said.text, said.truncated, said.tool_calls)
        self.hear([reply.message])
        return reply

    def _ask(self, seed: str) -> ChatReply:
        if self.bought is None:
            return chat(self.model, self._with_files())
        if (key := digest_of([seed, self.request.model_dump(mode="json")])) not in self.bought:
            self.bought[key] = chat(self.model, self._with_files())
        return self.bought[key]

    def _with_files(self) -> ChatRequest:
        return self.request.model_copy(update={"messages": media.inline_messages(self.request.messages)})

    def hear(self, messages: list[Message]) -> None:
        self.request.messages += map(dict, with_media_after_tools(messages))

    def add_to(self, rollout: Rollout) -> Rollout:
        return replace(rollout, served=self.replies)
