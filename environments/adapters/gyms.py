"""What the adapters of SkyRL-Gym, GEM, NeMo Gym and BrowserGym share: settings, and the judgement of an episode."""

import math
from typing import Annotated, Any

from pydantic import Field

from environments.adapters.base import Options
from environments.adapters.model_calls import CUT_OFF
from environments.episodes import Episode, Judgement, Message, Reply, Traits, Turn
from runs.protocol.vocabulary import Outcome

EntryPoint = Annotated[str, Field(pattern=r"^[\w.]+:\w+$")]


class GymOptions(Options):
    # The total reward that passes. Without it, an environment whose rule is not known gives scores only.
    pass_at: float | None = None
    deterministic: bool | None = None
    network: bool = False
    timeout_seconds: Annotated[float, Field(gt=0, le=3600)] = 300

    def traits(self, *, known_to_repeat: bool = False, **others: Any) -> Traits:
        return Traits(
            deterministic=known_to_repeat if self.deterministic is None else self.deterministic,
            needs_network=self.network,
            timeout_seconds=self.timeout_seconds,
            **others,
        )


class SteppedEpisode(Episode):
    """For a library with Gymnasium's loop. The episode's reward is the sum of its steps'."""

    def __init__(self, pass_at: float | None) -> None:
        self._pass_at = pass_at
        self._rewards: list[float] = []

    def act(self, text: str) -> tuple[list[Message], float, bool]:
        """What the model is told, the reward, and whether the episode has ended."""
        raise NotImplementedError

    def has_won(self) -> bool | None:
        """By the environment's own rule, where that is known."""
        return None

    def step(self, reply: Reply) -> Turn | Judgement:
        messages, reward, done = self.act(reply.text)
        self._rewards.append(float(reward))
        turn = Turn(messages, self._rewards[-1])
        return self.end(CUT_OFF if reply.truncated else None, turn) if done else turn

    def stop(self, reason: str) -> Judgement:
        return self.end(reason, None)

    def end(self, cut_short: str | None, last: Turn | None) -> Judgement:
        """The reward is the library's even where the model was `cut_short`.

        Some libraries pay less than 0 for a wrong answer. Were a cut-off reply paid 0, rambling would beat trying.
        """
        total, mark = math.fsum(self._rewards), self._pass_at
        won = self.has_won() if mark is None else total >= mark or math.isclose(total, mark)
        outcome = Outcome.SCORED if won is None else Outcome.PASSED if won and not cut_short else Outcome.FAILED
        reason = cut_short or "The environment ended the episode."
        return Judgement(outcome, total, None, f"{reason} It paid {total:g}.", last)
