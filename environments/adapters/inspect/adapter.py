"""An Inspect task's samples, each played by the task's own solver and scorer."""

import os
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from environments.adapters.base import refuse_grader
from environments.adapters.inspect import InspectOptions
from environments.adapters.model_calls import LoopEpisode
from environments.adapters.samples import Samples
from environments.episodes import Environment, Episode, Player, Survey, Task, Traits, script

CALLS_AT_ONCE = 64


class Inspect(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        options = InspectOptions.read(settings)
        return Traits(
            deterministic=options.deterministic,
            needs_network=options.network,
            concurrency=CALLS_AT_ONCE,
            timeout_seconds=options.timeout_seconds,
            # A cache of replies that lasted would answer for a later model.
            variables={"INSPECT_DISPLAY": "none", "INSPECT_CACHE_DIR": "/tmp/inspect-cache"},
        )

    @classmethod
    def survey(cls) -> Survey:
        from environments.adapters.inspect.tasks import task_names

        return Survey(task_names())

    def __init__(self, name: str, settings: dict[str, Any], grader: Any) -> None:
        from environments.adapters.inspect.evaluation import Evaluation
        from environments.adapters.inspect.tasks import load_task, sample_of

        refuse_grader(grader, "An Inspect task")
        options = InspectOptions.read(settings)
        # Names of files are within the package.
        os.chdir(os.environ["HELDOUT_PACKAGE"])
        random.seed(0)
        self._task = load_task(name, options.args)
        self._samples = Samples(options, map(sample_of, self._task.dataset))
        self._evaluation = Evaluation(self._task, options)

    def tasks(self, seed: int) -> Iterator[Task]:
        return self._samples.tasks(seed)

    def episode(self, task: Task) -> Episode:
        return LoopEpisode(partial(self._evaluation.play, self._samples.of(task).own))

    def solution(self, task: Task) -> Player | None:
        from environments.adapters.inspect.tasks import right_reply

        reply = right_reply(self._task, self._samples.of(task).own)
        return self._samples.solution(task) or (script(reply) if reply else None)
