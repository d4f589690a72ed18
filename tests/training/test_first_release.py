"""Programs written against the first release, which drove environments in their own process."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from environments.episodes import EnvironmentFailure, Judgement, Reply, Task
from recipes.training.chat import Chat
from recipes.training.rollouts import RolloutDriver
from recipes.training.sampler import Decoding
from recipes.training.session import environment_of, plan_tasks
from recipes.training.trainer import trl_columns
from runs.protocol.vocabulary import Outcome
from tests.training.jobs import request_for
from tests.training.tiny import END, tiny_recipe, tiny_tokenizer


class Patient:
    """Passes after as many replies as its task expects."""

    def __init__(self, task):
        self.left = int(task.expected)

    def start(self):
        return [{"role": "user", "content": "1"}]

    def step(self, reply):
        self.left -= 1
        if self.left < 0:
            raise ConnectionError("no server")
        return [{"role": "user", "content": "2"}] if self.left else Judgement(Outcome.PASSED, 1.0, reply.text, "Done.")


def test_a_driver_plays_an_environment_and_a_sampler_of_the_callers_own():
    sampler = SimpleNamespace(sample=lambda prompts, how: [how.completion([5, END], [-0.5] * 2) for _ in prompts])
    driver = RolloutDriver(SimpleNamespace(episode=Patient), Chat(tiny_tokenizer(), tiny_recipe().prompt), sampler)
    tasks = [Task("?", expected) for expected in ("1", "25", "0", "no number")]
    rollouts = driver.play(tasks, 1, Decoding(8, 1.0, frozenset({END})))
    columns = trl_columns(rollouts, pad_id=0)
    assert columns["reward"] == [1, 1, None, None]
    assert [sum(mask) for mask in columns["env_mask"]] == [2, 50, 0, 0]
    assert rollouts[2].judgement.reason == "The environment failed: ConnectionError: no server"


def test_a_plans_environment_opens_episodes():
    plan = plan_tasks(request_for(tasks=2, steps=1))
    with closing(plan.environment):
        task = plan.held_out[0]
        assert plan.environment.episode(task).step(Reply(task.expected)).outcome is Outcome.PASSED


def test_an_environment_that_executes_replies_is_not_opened_in_the_callers_process():
    recipe = tiny_recipe()
    source = recipe.environment.model_copy(update={"name": "countdown"})
    with pytest.raises(EnvironmentFailure, match="executes code"):
        environment_of(recipe.model_copy(update={"environment": source}))
