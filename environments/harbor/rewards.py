"""What a Harbor verifier's rewards amount to, here or in a job folder."""

import json
import math
from statistics import fmean

from runs.protocol.limits import MAX_REWARD


class NoReward(ValueError):
    """The verifier left no usable reward. That is an error, and never a zero."""


def read_reward(name: str, content: bytes) -> float:
    text = content.decode(errors="replace")
    try:
        return reward_of(json.loads(text) if name.endswith(".json") else float(text))
    except (ValueError, RecursionError):
        raise NoReward(f"The tests wrote {text.strip()[:80]!r} to {name}, which is not a reward.") from None


def reward_of(rewards: object) -> float:
    """Of several named rewards, the one named `reward`, or else their mean."""
    if isinstance(rewards, dict):
        values = [rewards["reward"]] if "reward" in rewards else list(rewards.values())
    else:
        values = [rewards]
    if not values or not all(_is_usable(value) for value in values):
        raise NoReward("The verifier's reward is not a finite number.")
    return fmean(values)


def _is_usable(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) <= MAX_REWARD and math.isfinite(value)
