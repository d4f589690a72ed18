"""Attempts as a GRPO run reports them, each with 2 KB of English and code."""

import random
import re
from collections.abc import Iterator
from itertools import count
from pydoc_data.topics import topics
from typing import Any

INPUT_BYTES = 512
OUTPUT_BYTES = 1536
GROUP_SIZE = 8
ATTEMPTS_A_STEP = 64
# Python's reference manual, less the rules and indents that would make it easier to compress than a model's replies.
_TEXT = re.sub(r"([ *=~+-])\1+", r"\1", "\n".join(topics.values())).encode()


def attempts() -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    for number in count():
        passed = chance.random() < 0.4
        yield {
            "kind": "task_completed",
            "phase": "training",
            "task_id": f"train-{number // GROUP_SIZE}",
            "attempt": number % GROUP_SIZE + 1,
            "step": number // ATTEMPTS_A_STEP,
            "source": "rank-0",
            "outcome": "passed" if passed else "failed",
            "reward": float(passed),
            "duration_ms": round(chance.uniform(200, 4000), 3),
            "input": _passage(chance, INPUT_BYTES),
            "output": _passage(chance, OUTPUT_BYTES),
        }


def _passage(chance: random.Random, size: int) -> str:
    start = chance.randrange(len(_TEXT) - size)
    return _TEXT[start : start + size].decode(errors="ignore")
