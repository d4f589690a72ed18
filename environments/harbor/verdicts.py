"""What comes of a trial, in any sandbox."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from environments.episodes import Judgement
from environments.harnesses.sandbox import Finished, Sandbox, Turn
from runs.protocol.text import MAX_REWARD
from runs.protocol.vocabulary import Outcome

QUOTED_CHARACTERS = 2000

# Works on one step, and raises SandboxError if the trial says nothing about the model. In Harbor's words, the oracle
# runs the reference solution and nop does nothing.
Agent = Callable[[Sandbox, Turn], None] | Literal["oracle", "nop"]


@dataclass(frozen=True)
class Played:
    judgement: Judgement
    # These two are of the oracle.
    solution: Finished | None = None
    left_processes: bool = False


class NoReward(ValueError):
    """The verifier left no usable reward. That is an error, and never a zero."""


def reward_of(rewards: object) -> float:
    """Of several named rewards, the one named `reward`, or else their mean."""
    if isinstance(rewards, dict):
        values = [rewards["reward"]] if "reward" in rewards else list(rewards.values())
    else:
        values = [rewards]
    if not values or not all(isinstance(value, int | float) and abs(value) <= MAX_REWARD for value in values):
        raise NoReward("The verifier's reward is not a finite number.")
    return fmean(values)


def judged(rewards: object, output: str) -> Judgement:
    try:
        reward = reward_of(rewards)
    except NoReward as error:
        return unjudged(str(error), output)
    outcome = Outcome.PASSED if reward >= 1 else Outcome.FAILED
    return Judgement(outcome, reward, None, with_output(f"The tests gave a reward of {reward:g}.", output))


def unjudged(sentence: str, output: str = "") -> Judgement:
    return Judgement(Outcome.ERROR, None, None, with_output(sentence, output))


def with_output(sentence: str, output: str) -> str:
    return f"{sentence}\n{output.strip()[-QUOTED_CHARACTERS:]}".strip()
