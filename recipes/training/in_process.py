"""The first release's way to drive an environment: in the caller's own process. No job uses it."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, cast

from environments.adapters.registry import open_environment
from environments.episodes import Environment, EnvironmentFailure, Episode, Judgement, Reply, Task, Turn
from environments.graders.opening import most_seconds, open_grader
from environments.host.client import HostedEnvironment
from environments.host.declaration import traits_of
from environments.host.episode import HostedEpisode
from recipes.compile import JobRequest
from recipes.definition import Recipe
from recipes.training import task_plan
from recipes.training.chat import Chat
from recipes.training.episode_driver import EpisodeDriver
from recipes.training.rollouts import Rollout, Row
from recipes.training.sampler import Decoding, Sampler
from runs.protocol.vocabulary import Outcome

logger = logging.getLogger(__name__)


def environment_of(recipe: Recipe) -> Environment:
    source = recipe.environment
    if traits_of(source.adapter, source.name, source.settings).executes_replies or most_seconds(recipe.grader):
        raise EnvironmentFailure(
            f"Grading {source.name} executes code. Use task_plan.environment_of, which sandboxes it."
        )
    return open_environment(source.adapter, source.name, source.settings, open_grader(recipe.grader))


def plan_tasks(request: JobRequest) -> task_plan.TaskPlan:
    return task_plan.plan_tasks(request, _HostedAndLocal(request.recipe))


class _HostedAndLocal(HostedEnvironment):
    """A `Session` needs a hosted environment, and the caller may also open episodes itself."""

    def __init__(self, recipe: Recipe) -> None:
        source, self._recipe = recipe.environment, recipe
        super().__init__(source.adapter, source.name, source.settings, recipe.grader.model_dump(mode="json"))

    @cached_property
    def _local(self) -> Environment:
        return environment_of(self._recipe)

    def episode(self, task: Task) -> Episode:
        return self._local.episode(task)


@dataclass(frozen=True)
class RolloutDriver:
    environment: Environment
    chat: Chat
    sampler: Sampler

    def play(self, tasks: Sequence[Task], attempts: int, decoding: Decoding) -> list[Rollout]:
        """No limit on turns or tokens ends an episode, unless the recipe sets one."""
        sampler = SimpleNamespace(sample=self.sampler.sample, forget=getattr(self.sampler, "forget", lambda: None))
        host = cast(HostedEnvironment, _LocalHost(self.environment))
        driver = EpisodeDriver(host, self.chat, cast(Sampler, sampler), context=sys.maxsize)
        driver.max_turns = self.chat.prompt.max_turns or sys.maxsize
        return driver.play(tasks, attempts, decoding)


class _LocalHost:
    """As much of `HostedEnvironment` as `EpisodeDriver` uses. An episode needs only `start` and `step`."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._episodes: dict[HostedEpisode, Episode] = {}

    def waves(self, items: Sequence[int]) -> list[Sequence[int]]:
        return [items]

    def start(self, tasks: Sequence[Task]) -> list[HostedEpisode]:
        records = [HostedEpisode(task, number) for number, task in enumerate(tasks)]
        for record in records:
            with _failing_as_an_error(record):
                self._episodes[record] = self._environment.episode(record.task)
                record.messages = list(self._episodes[record].start())
        return records

    def step(self, records: Sequence[HostedEpisode], replies: Sequence[Reply]) -> list[Turn | Judgement]:
        return list(map(self._step, records, replies))

    def stop(self, records: Sequence[HostedEpisode], reason: str) -> None:
        for record in records:
            record.judgement = record.unfinished(reason)

    def _step(self, record: HostedEpisode, reply: Reply) -> Turn | Judgement:
        with _failing_as_an_error(record):
            said = self._episodes[record].step(reply)
            response = said if isinstance(said, Turn | Judgement) else Turn(list(said))
            record.record(reply, response)
            return response
        record.record(reply, record.ending)
        return record.ending


@contextmanager
def _failing_as_an_error(record: HostedEpisode) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever breaks in an environment is missing data, and never a wrong answer.
        logger.exception("The environment failed on task %s.", record.task.id)
        reason = f"The environment failed: {type(error).__name__}: {error}"
        record.judgement = Judgement(Outcome.ERROR, None, None, reason)


def trl_columns(rollouts: list[Rollout], pad_id: int) -> dict[str, Any]:
    """For a stock trainer's `rollout_func`, which wants one row for each rollout. An error's is masked."""
    rows = []
    for rollout in rollouts:
        [row] = rollout.rows or [Row([pad_id], [pad_id], [0], [0.0])]
        rows.append(row)
    return {
        "prompt_ids": [row.prompt_ids for row in rows],
        "completion_ids": [row.completion_ids for row in rows],
        "env_mask": [row.loss_mask for row in rows],
        "logprobs": [row.logprobs for row in rows],
        "reward": [rollout.judgement.reward for rollout in rollouts],
    }
