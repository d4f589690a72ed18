"""Harbor tasks as an environment: the generated suite, or a team's checked set. A harness plays them."""

import os
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from environments.episodes import Environment, EnvironmentFailure, Episode, Task
from environments.graders import Grader
from environments.harbor.suite.generator import SuiteSettings, generate, puzzle_of
from environments.harbor.task import TASKS_PATH, HarborTask, read_entries, read_stored_task

NEEDS_A_HARNESS = "Harbor tasks are played by a harness in a sandbox, so the recipe must name its harnesses."


class HarborEnvironment(Environment):
    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        self._suite = None if "sha256" in settings else SuiteSettings.model_validate(settings)

    def tasks(self, seed: int) -> Iterator[Task]:
        if self._suite:
            for family, draw in self._suite.draws(seed):
                yield Task(puzzle_of(family, draw).instruction, "", data={"family": family, "draw": draw})
        else:
            entries = read_entries(_stored_set())
            Random(seed).shuffle(entries)
            yield from (entry.task for entry in entries)

    def episode(self, task: Task) -> Episode:
        raise EnvironmentFailure(NEEDS_A_HARNESS)


def harbor_task(task: Task) -> HarborTask:
    return read_stored_task(_stored_set(), task.data["digest"]) if "digest" in task.data else generate(**task.data)


def _stored_set() -> Path:
    return Path(os.environ["HELDOUT_INPUTS"], "tasks", TASKS_PATH)
