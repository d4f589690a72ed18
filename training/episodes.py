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
class _Play:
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
            plays = list(map(self._begin, self._environment.start([tasks[group] for group in wave]), wave))
            while going := self._within_limits(plays):
                self._take_turn(going, decoding, numbers)
            self._sampler.forget()
            rollouts += [play.rollout() for play in plays]
        for reason in {each.judgement.reason for each in rollouts if each.judgement.outcome is Outcome.ERROR}:
            logger.warning("An attempt ended in an error. %s", reason)
        return rollouts

    def _begin(self, episode: HostedEpisode, group: int) -> _Play:
        if episode.judgement:
            return _Play(episode, group, Row([]), [])
        messages = self._chat.opening(episode.messages)
        return _Play(episode, group, Row(self._chat.prompt_ids(messages, episode.tools)), messages)

    def _within_limits(self, plays: list[_Play]) -> list[_Play]:
        """Those that may take another turn. The others are ended."""
        spent: dict[str, list[HostedEpisode]] = defaultdict(list)
        for play in [play for play in plays if not play.episode.judgement]:
            if len(play.episode.replies) >= self.max_turns:
                spent[f"The episode had not ended after {self.max_turns} turns."].append(play.episode)
            elif len(play.row.token_ids) >= self._max_tokens:
                spent[f"The limit of {self._max_tokens:,} tokens left no room for a reply."].append(play.episode)
        for reason, episodes in spent.items():
            self._environment.stop(episodes, reason)
        return [play for play in plays if not play.episode.judgement]

    def _take_turn(self, plays: list[_Play], decoding: Decoding, group_numbers: list[int]) -> None:
        prompts = [play.row.token_ids for play in plays]
        rooms = [self._max_tokens - len(prompt) for prompt in prompts]
        completions = sample_within(self._sampler, prompts, rooms, decoding)
        replies = list(map(self._reply, plays, completions, (group_numbers[play.group] for play in plays)))
        responses = self._environment.step([play.episode for play in plays], replies)
        for play, completion, reply, response in zip(plays, completions, replies, responses, strict=True):
            play.row.add_sampled(completion)
            turn = (response.last_turn or Turn([])) if isinstance(response, Judgement) else response
            paid = {} if turn.reward is None else {"reward": turn.reward}
            play.messages += [cast(Message, {**reply.message, **paid}), *turn.messages]
            if not isinstance(response, Judgement):
                play.row.add_given(self._chat.bridge_ids(completion.token_ids[-1], turn.messages))

    def _reply(self, play: _Play, completion: Completion, group: int) -> Reply:
        message = self._chat.read(play.row.token_ids, completion.token_ids, play.episode.tools)
        truncated, calls = completion.finish_reason == "length", message.get("tool_calls", [])
        return Reply(message["content"], truncated, calls, list(completion.token_ids), self.trainer_state, group)
