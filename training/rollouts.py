"""The tokens, messages and grade of one attempt, as baseline, training and evaluation all use them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Protocol

from environments.episodes import Judgement, Message, Reply, Task, Tool
from environments.graders.judge import Judge
from environments.host.client import HostedEpisode
from runs.protocol.endpoints import ChatReply
from runs.protocol.events import Usage
from runs.protocol.vocabulary import Outcome
from training.samplers.base import Completion

TOKEN_COUNTS = ("prompt_tokens", "completion_tokens")


def known_sum(counts: Iterable[int | None]) -> int | None:
    """None if any is, or if there are none."""
    listed = list(counts)
    return None if not listed or None in listed else sum(filter(None, listed))


@dataclass
class Row:
    """One unbroken sequence of tokens. The last three lists have the same length."""

    prompt_ids: list[int]
    completion_ids: list[int] = field(default_factory=list)
    # 1 where the model chose the token, and 0 where the environment did.
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def add_sampled(self, completion: Completion) -> None:
        self.completion_ids += completion.token_ids
        self.loss_mask += [1] * len(completion.token_ids)
        self.logprobs += completion.logprobs

    def add_given(self, token_ids: list[int]) -> None:
        self.completion_ids += token_ids
        self.loss_mask += [0] * len(token_ids)
        self.logprobs += [0.0] * len(token_ids)

    def through_last_reply(self) -> "Row":
        """Drops the tokens after the last reply, which teach nothing and may lie beyond the model's context."""
        end = len(self.loss_mask) - self.loss_mask[::-1].index(1)
        return Row(self.prompt_ids, self.completion_ids[:end], self.loss_mask[:end], self.logprobs[:end])

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_ids + self.completion_ids

    @property
    def prompt_lengths(self) -> list[int]:
        """For each reply in the row, the number of tokens before it."""
        steps = enumerate(pairwise([0, *self.loss_mask]), len(self.prompt_ids))
        return [position for position, step in steps if step == (0, 1)]


@dataclass(frozen=True)
class Rollout:
    """One attempt. Its reward belongs to all of its rows. An error has no reward, and no rows to train on."""

    task: Task
    # Rollouts of one group try the same task in the same harness, and are measured against each other.
    group: int
    judgement: Judgement
    # Each sampled token is marked in exactly one of them, so that their number does not change the rollout's weight.
    rows: list[Row]
    messages: list[Message]
    last_reply: Reply | None
    harness: str | None = None
    # Those that the model was offered.
    tools: list[Tool] = field(default_factory=list)
    # What a replay needs. A harness's rollout has none.
    episode: HostedEpisode | None = None
    # The number of optimizer steps behind the weights that sampled its oldest token.
    policy_version: int | None = None
    seconds: float = 0
    # An endpoint's replies, which it has in place of rows.
    served: list[ChatReply] = field(default_factory=list)

    @property
    def cut_off(self) -> bool:
        return bool(self.last_reply and self.last_reply.truncated)

    def judged_by(self, judge: Judge) -> "Rollout":
        messages = self.episode.messages if self.episode else self.messages
        judgement = judge.of_attempt(self.judgement, self.task, messages, self.last_reply)
        return replace(self, judgement=judgement, rows=[] if judgement.outcome is Outcome.ERROR else self.rows)

    @property
    def usage(self) -> Usage | None:
        calls = sum(len(message.get("tool_calls") or ()) for message in self.messages)
        if self.served:
            tokens = {name: known_sum(getattr(each, name) for each in self.served) for name in TOKEN_COUNTS}
            return Usage(turns=len(self.served), tool_calls=calls, **tokens)
        if not self.rows:
            return None
        prompts = [length for row in self.rows for length in row.prompt_lengths]
        return Usage(
            turns=len(prompts),
            tool_calls=calls,
            prompt_tokens=sum(prompts),
            completion_tokens=sum(sum(row.loss_mask) for row in self.rows),
        )


@dataclass(frozen=True)
class Group:
    """Several attempts at one task."""

    task: Task
    attempts: int
    temperature: float
    # With the attempt and the turn, it gives each reply random numbers of its own, whatever runs beside it.
    seed: str = ""
    top_p: float = 1.0
    # For a Python grader: where training stood when the group began.
    trainer_state: dict[str, Any] | None = None


class Driver(Protocol):
    async def play(self, group: Group) -> list[Rollout]:
        """A rollout for each attempt. Any number of groups may be under way, all on the workers' thread."""

    def abandon(self) -> None:
        """After a cancellation: ends whatever is left of its rollouts. It can then play again."""
