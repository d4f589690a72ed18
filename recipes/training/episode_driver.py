"""Plays episodes with a sampler."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from environments.episodes import Environment, Episode, Judgement, Message, Reply, Task
from recipes.training.chat import Chat
from recipes.training.rollouts import Rollout, Row
from recipes.training.sampler import Completion, Decoding, Sampler
from runs.protocol.vocabulary import Outcome

logger = logging.getLogger(__name__)


@dataclass
class _Play:
    task: Task
    group: int
    episode: Episode = field(init=False)
    row: Row = field(init=False)
    messages: list[Message] = field(default_factory=list)
    last_reply: Reply | None = None
    judgement: Judgement | None = None

    @contextmanager
    def environment_call(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever breaks in an environment is missing data, and never a wrong answer.
            logger.exception("The environment failed on task %s.", self.task.id)
            reason = f"The environment failed: {type(error).__name__}: {error}"
            self.judgement = Judgement(Outcome.ERROR, None, None, reason)

    def rollout(self) -> Rollout:
        assert self.judgement is not None
        rows = [] if self.judgement.outcome is Outcome.ERROR else [self.row]
        return Rollout(self.task, self.group, self.judgement, rows, self.messages, self.last_reply)


@dataclass(frozen=True)
class EpisodeDriver:
    environment: Environment
    chat: Chat
    sampler: Sampler

    def play(self, tasks: Sequence[Task], attempts: int, decoding: Decoding) -> list[Rollout]:
        """`attempts` rollouts of each task, group after group. All open episodes take each turn together."""
        plays = [self._start(task, group) for group, task in enumerate(tasks) for _ in range(attempts)]
        while going := [play for play in plays if play.judgement is None]:
            prompts = [play.row.prompt_ids + play.row.completion_ids for play in going]
            for play, completion in zip(going, self.sampler.sample(prompts, decoding), strict=True):
                self._answer(play, completion)
        return [play.rollout() for play in plays]

    def _start(self, task: Task, group: int) -> _Play:
        play = _Play(task, group)
        with play.environment_call():
            play.episode = self.environment.episode(task)
            play.messages = self.chat.opening(play.episode.start())
        if play.judgement is None:
            play.row = Row(self.chat.prompt_ids(play.messages))
        return play

    def _answer(self, play: _Play, completion: Completion) -> None:
        play.row.add_sampled(completion)
        play.last_reply = Reply(self.chat.text(completion.token_ids), completion.finish_reason == "length")
        play.messages.append(Message(role="assistant", content=play.last_reply.text))
        with play.environment_call():
            response = play.episode.step(play.last_reply)
            if isinstance(response, Judgement):
                play.judgement = response
            else:
                play.messages += response
                play.row.add_given(self.chat.bridge_ids(completion.token_ids[-1], response))
