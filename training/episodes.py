"""Plays an environment's episodes, each at its own pace. An episode is one row, of the very tokens sampled."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Protocol, TypeVar, cast

from environments.episodes import Judgement, Message, Reply, Tool, Turn
from environments.graders.grade import with_system_prompt
from environments.host.client import HostedEnvironment, HostedEpisode
from recipes.definition import DEFAULT_TURNS, Prompt
from runs.protocol.media import text_in
from runs.protocol.vocabulary import Outcome
from training.chat import Chat, Json
from training.processor import UnusableMedia
from training.rollouts import Group, Rollout, Row
from training.samplers.base import Decoding
from training.workers import RolloutWorkers

T = TypeVar("T")


class NoReply(Exception):
    """The model could not be asked, which makes the attempt an error. The message says why."""


class Conversation(Protocol):
    """The model's side of one episode."""

    @property
    def no_room(self) -> str | None:
        """Why there can be no further reply, if so."""

    async def reply(self, seed: str) -> Reply: ...

    def hear(self, messages: list[Message]) -> None: ...

    def add_to(self, rollout: Rollout) -> Rollout:
        """With what only this side knows, such as tokens."""


class EpisodePolicy(Protocol):
    @property
    def prompt(self) -> Prompt: ...

    def conversation(self, messages: list[Message], tools: list[Tool], group: Group) -> Conversation: ...


@dataclass(frozen=True)
class TokenPolicy:
    """The job's own model, behind its sampler."""

    chat: Chat
    workers: RolloutWorkers
    stop_ids: frozenset[int]
    model_context: int

    @property
    def prompt(self) -> Prompt:
        return self.chat.prompt

    @property
    def context(self) -> int:
        return min(self.prompt.max_episode_tokens or self.model_context, self.model_context)

    def decoding(self, group: Group) -> Decoding:
        return Decoding(self.prompt.max_new_tokens, group.temperature, self.stop_ids, group.top_p, self.chat.stop_text)

    def conversation(self, messages: list[Message], tools: list[Tool], group: Group) -> Conversation:
        return _TokenConversation(self, self.decoding(group), tools, Row(self.chat.prompt_ids(messages, tools)))


@dataclass
class _TokenConversation:
    policy: TokenPolicy
    decoding: Decoding
    tools: list[Tool]
    row: Row
    versions: list[int] = field(default_factory=list)
    calls: Sequence[Json] = ()

    @property
    def no_room(self) -> str | None:
        limit = self.policy.context
        return f"The limit of {limit:,} tokens left no room for a reply." if len(self.row.token_ids) >= limit else None

    async def reply(self, seed: str) -> Reply:
        prompt = self.row.token_ids
        said = await self.policy.workers.sample(prompt, self.decoding, self.policy.context, seed)
        self.row.add_sampled(said)
        self.versions.append(said.version)
        message = self.policy.chat.read(prompt, said.token_ids, self.tools)
        self.calls = calls = message.get("tool_calls", [])
        return Reply(text_in(message["content"]), said.finish_reason == "length", calls, said.token_ids)

    def hear(self, messages: list[Message]) -> None:
        self.row.add_given(self.policy.chat.bridge_ids(self.row.completion_ids, messages, self.calls))

    def add_to(self, rollout: Rollout) -> Rollout:
        if not self.versions or rollout.judgement.outcome is Outcome.ERROR:
            return rollout
        return replace(rollout, rows=[self.row.through_last_reply()], policy_version=min(self.versions))


@dataclass
class _LiveEpisode:
    episode: HostedEpisode
    began: float
    # More than one where the environment has written its prompt anew.
    conversations: list[Conversation] = field(default_factory=list)
    # As the model met them, with the recipe's system prompt, and with the reward of each reply that had one.
    messages: list[Message] = field(default_factory=list)
    # A reply to a question, which waits to be judged with the rest of its group.
    unjudged: Reply | None = None
    ended: float = 0

    def record(self, reply: Reply, response: Turn | Judgement) -> None:
        turn = (response.last_turn or Turn([])) if isinstance(response, Judgement) else response
        paid = {} if turn.reward is None else {"reward": turn.reward}
        self.messages += [cast(Message, {**reply.message, **paid}), *turn.messages]

    def rollout(self) -> Rollout:
        episode = self.episode
        last_reply = episode.replies[-1] if episode.replies else None
        details: dict[str, Any] = {"tools": episode.tools, "episode": episode, "seconds": self.ended - self.began}
        rollout = Rollout(episode.task, 0, episode.ending, [], self.messages, last_reply, **details)
        parts = [conversation.add_to(rollout) for conversation in self.conversations]
        if len(parts) < 2:
            return next(iter(parts), rollout)
        versions = [part.policy_version for part in parts if part.policy_version is not None]
        rows, served = [row for part in parts for row in part.rows], [each for part in parts for each in part.served]
        return replace(rollout, rows=rows, served=served, policy_version=min(versions, default=None))


class EpisodeDriver:
    """It keeps to the number of open episodes, and of calls at once, that the environment declares."""

    def __init__(self, environment: HostedEnvironment, policy: EpisodePolicy) -> None:
        self.environment, self.policy = environment, policy
        self.max_turns = policy.prompt.max_turns or DEFAULT_TURNS
        self._group_numbers = count()
        traits = environment.traits
        self._room = asyncio.Semaphore(traits.capacity) if traits.capacity else nullcontext()
        self._calls = ThreadPoolExecutor(traits.concurrency)
        self._starting, self._all_started = 0, asyncio.Event()

    async def play(self, group: Group) -> list[Rollout]:
        number = next(self._group_numbers)
        played = await asyncio.gather(*(self._play(group, number, attempt) for attempt in range(group.attempts)))
        if waiting := [(live, live.unjudged) for live in played if live.unjudged]:
            episodes, replies = [live.episode for live, _ in waiting], [reply for _, reply in waiting]
            responses = await self._call(self.environment.step, episodes, replies)
            for (live, reply), response in zip(waiting, responses, strict=True):
                live.record(reply, response)
                live.ended = time.monotonic()
        return [live.rollout() for live in played]

    def abandon(self) -> None:
        self.environment.close()
        self._calls.shutdown()
        # A call that was under way may have started another process.
        self.environment.close()
        self._calls = ThreadPoolExecutor(self.environment.traits.concurrency)

    async def _play(self, group: Group, number: int, attempt: int) -> _LiveEpisode:
        async with self._room:
            began = time.monotonic()
            live = _LiveEpisode(episode := await self._start(group), began)
            if not episode.judgement:
                live.messages = with_system_prompt(episode.messages, self.policy.prompt.system)
                try:
                    live.conversations.append(self.policy.conversation(list(live.messages), episode.tools, group))
                    await self._converse(live, live.conversations[0], group, number, attempt)
                except (NoReply, UnusableMedia) as error:
                    await self._call(self.environment.stop, [episode], str(error))
                    episode.judgement = Judgement(Outcome.ERROR, None, None, str(error))
        live.ended = time.monotonic()
        return live

    async def _start(self, group: Group) -> HostedEpisode:
        self._starting += 1
        self._all_started.clear()
        try:
            [episode] = await self._call(self.environment.start, [group.task])
        finally:
            self._starting -= 1
            if not self._starting:
                self._all_started.set()
        if episode.is_question:
            # Questions open at once. Asking them in one batch makes their rounding, and so the run, repeatable.
            await self._all_started.wait()
        return episode

    async def _converse(
        self, live: _LiveEpisode, conversation: Conversation, group: Group, number: int, attempt: int
    ) -> None:
        episode, reason = live.episode, f"The episode had not ended after {self.max_turns} turns."
        tools = episode.tools
        for turn in range(self.max_turns):
            if conversation.no_room:
                reason = conversation.no_room
                break
            said = await conversation.reply(f"{group.seed}:{attempt}:{turn}")
            reply = replace(said, trainer_state=group.trainer_state, group=number)
            if episode.is_question and self.environment.judges_groups:
                live.unjudged = reply
                return
            [response] = await self._call(self.environment.step, [episode], [reply])
            live.record(reply, response)
            if isinstance(response, Judgement):
                return
            if response.fresh:
                tools = tools if response.tools is None else response.tools
                opening = with_system_prompt(response.messages, self.policy.prompt.system)
                live.conversations.append(conversation := self.policy.conversation(opening, tools, group))
            else:
                conversation.hear(response.messages)
        await self._call(self.environment.stop, [episode], reason)

    async def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._calls, method, *arguments)
