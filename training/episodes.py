"""Plays an environment's episodes with a sampler. An episode is one row, of the very tokens that were sampled."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, cast

from environments.episodes import Judgement, Message, Reply, Task, Turn
from environments.host.client import HostedEnvironment, HostedEpisode
from runs.protocol.vocabulary import Outcome
from training.chat import Chat
from training.rollouts import Rollout, Row
from training.samplers.base import Completion, Decoding, Sampler, sample_within

logger = logging.getLogger(__name__)

DEFAULT_TURNS = 20


@dataclass
class _LiveEpisode:
    episode: HostedEpisode
    group: int
    row: Row
    # As the model met them, with the recipe's system prompt, and with the reward of each reply that had one.
    messages: list[Message]

    def rollout(self) -> Rollout:
        episode, judgement = self.episode, self.episode.judgement
        assert judgement is not None
        rows = [self.row.through_last_reply()] if episode.replies and judgement.outcome is not Outcome.ERROR else []
        last_reply = episode.replies[-1] if episode.replies else None
        return Rollout(
            episode.task, self.group, judgement, rows, self.messages, last_reply, tools=episode.tools, episode=episode
        )


class EpisodeDriver:
    def __init__(self, environment: HostedEnvironment, chat: Chat, sampler: Sampler, context: int) -> None:
        self._environment, self._chat, self._sampler = environment, chat, sampler
        self.max_turns = chat.prompt.max_turns or DEFAULT_TURNS
        self._max_tokens = min(chat.prompt.max_episode_tokens or context, context)
        # For a Python grader: where training stands while a step is played, and a number for each group.
        self.trainer_state: dict[str, Any] | None = None
        self._group_numbers = count()

    def play(self, tasks: Sequence[Task], attempts: int, decoding: Decoding) -> list[Rollout]:
        """All the episodes that the environment can hold at once take each turn together."""
        groups = [group for group in range(len(tasks)) for _ in range(attempts)]
        numbers = [next(self._group_numbers) for _ in tasks]
        rollouts = []
        for wave in self._environment.waves(groups):
            running = list(map(self._begin, self._environment.start([tasks[group] for group in wave]), wave))
            while unfinished := self._within_limits(running):
                self._take_turn(unfinished, decoding, numbers)
            self._sampler.forget()
            rollouts += [live.rollout() for live in running]
        for reason in {each.judgement.reason for each in rollouts if each.judgement.outcome is Outcome.ERROR}:
            logger.warning("An attempt ended in an error. %s", reason)
        return rollouts

    def _begin(self, episode: HostedEpisode, group: int) -> _LiveEpisode:
        if episode.judgement:
            return _LiveEpisode(episode, group, Row([]), [])
        messages = self._chat.opening(episode.messages)
        return _LiveEpisode(episode, group, Row(self._chat.prompt_ids(messages, episode.tools)), messages)

    def _within_limits(self, running: list[_LiveEpisode]) -> list[_LiveEpisode]:
        """Those that may take another turn. The others are ended."""
        spent: dict[str, list[HostedEpisode]] = defaultdict(list)
        for live in [live for live in running if not live.episode.judgement]:
            if len(live.episode.replies) >= self.max_turns:
                spent[f"The episode had not ended after {self.max_turns} turns."].append(live.episode)
            elif len(live.row.token_ids) >= self._max_tokens:
                spent[f"The limit of {self._max_tokens:,} tokens left no room for a reply."].append(live.episode)
        for reason, episodes in spent.items():
            self._environment.stop(episodes, reason)
        return [live for live in running if not live.episode.judgement]

    def _take_turn(self, running: list[_LiveEpisode], decoding: Decoding, group_numbers: list[int]) -> None:
        prompts = [live.row.token_ids for live in running]
        rooms = [self._max_tokens - len(prompt) for prompt in prompts]
        completions = sample_within(self._sampler, prompts, rooms, decoding)
        replies = list(map(self._reply, running, completions, (group_numbers[live.group] for live in running)))
        responses = self._environment.step([live.episode for live in running], replies)
        for live, completion, reply, response in zip(running, completions, replies, responses, strict=True):
            live.row.add_sampled(completion)
            turn = (response.last_turn or Turn([])) if isinstance(response, Judgement) else response
            paid = {} if turn.reward is None else {"reward": turn.reward}
            live.messages += [cast(Message, {**reply.message, **paid}), *turn.messages]
            if not isinstance(response, Judgement):
                live.row.add_given(self._chat.bridge_ids(completion.token_ids[-1], turn.messages))

    def _reply(self, live: _LiveEpisode, completion: Completion, group: int) -> Reply:
        message = self._chat.read(live.row.token_ids, completion.token_ids, live.episode.tools)
        truncated, calls = completion.finish_reason == "length", message.get("tool_calls", [])
        return Reply(message["content"], truncated, calls, list(completion.token_ids), self.trainer_state, group)
