"""The benchmark's own tasks. It is installed as a third party's adapter would be, and runs in the host process."""

import math
import time
from collections.abc import Iterator
from itertools import count
from random import Random
from typing import Any

from environments.episodes import Environment, Episode, Judgement, Message, QuestionEpisode, Reply, Task, Traits, Turn
from environments.graders import Grader
from runs.protocol.vocabulary import Outcome

LOG_LINES = 30
TURNS = 3
# Of the logarithm of a wait. One wait in twenty is then over five times the median.
SPREAD = 1.0


def log_task(chance: Random) -> Task:
    services = [f"{name}-{chance.randrange(9)}" for name in ("auth", "billing", "cache", "search", "mail")]
    lines = [
        f"{number // 6:02}:{chance.randrange(60):02} {chance.choice(('INFO', 'WARN'))} {chance.choice(services)} "
        f"served {chance.randrange(900)} requests"
        for number in range(LOG_LINES)
    ]
    code = chance.randrange(500, 600)
    lines[chance.randrange(LOG_LINES)] = f"ERROR {chance.choice(services)} failed with code {code}"
    return Task("\n".join([*lines, "Which service failed, and with what code?"]), str(code))


class Waiting(Episode):
    def __init__(self, task: Task, mean_seconds: float, chance: Random) -> None:
        self._task = task
        self._waits = [mean_seconds / TURNS * chance.lognormvariate(-(SPREAD**2) / 2, SPREAD) for _ in range(TURNS)]

    def start(self) -> list[Message]:
        return self._task.opening

    def step(self, reply: Reply) -> Turn | Judgement:
        time.sleep(self._waits.pop())
        if self._waits:
            return Turn([Message(role="user", content="No. Guess again.")])
        return Judgement(Outcome.FAILED, 0.0, reply.text, "Out of guesses.")


class Adapter(Environment):
    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        self._grader, self._seconds, self._episodes = grader, settings.get("seconds", 0), count()

    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        if name == "documents":
            return Traits()
        return Traits(concurrency=256, timeout_seconds=30 + math.exp(5 * SPREAD) * settings.get("seconds", 0))

    def tasks(self, seed: int) -> Iterator[Task]:
        chance = Random(seed)
        while True:
            yield log_task(chance) if self._grader else Task(f"Guess a number below {chance.randrange(10**4)}.", "")

    def episode(self, task: Task) -> Episode:
        if self._grader:
            return QuestionEpisode(task, self._grader)
        return Waiting(task, self._seconds, Random(next(self._episodes)))
