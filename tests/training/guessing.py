"""A third party's multi-turn environment, which even a model with random weights sometimes wins."""

from recipes.definition import TaskSource
from tests.training.tiny import tiny_recipe

SOURCE = """
import os
import threading

RELEASED = threading.Event()

class Guess(Episode):
    def __init__(self, task, settings):
        self.task, self.settings, self.paid = task, settings, 0

    def start(self):
        if self.task.prompt == "broken":
            raise ConnectionError("no server")
        return self.task.opening

    def tools(self):
        return self.settings.get("tools", [])

    def step(self, reply):
        fault = self.settings.get("fault")
        if fault == "raises":
            1 / 0
        if fault == "exits" and self.task.prompt == "fatal":
            os._exit(1)
        if self.task.prompt == "waits":
            assert RELEASED.wait(25)
        if self.task.prompt == "releases" and self.task.expected in reply.text:
            RELEASED.set()
        said = "".join(call["function"]["arguments"] for call in reply.tool_calls) or reply.text
        if fault == "lax" or self.task.expected in said:
            return Judgement(Outcome.PASSED, self.paid + 1, said, "Right.", Turn([], 1))
        self.paid -= 0.25
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "No."} for call in reply.tool_calls]
        return Turn(results or [{"role": "user", "content": "Again?"}], -0.25)

class Adapter(Environment):
    def __init__(self, name, settings, grader):
        self.settings = settings

    @classmethod
    def declare(cls, name, settings):
        given = {name: settings[name] for name in ("capacity", "concurrency") if name in settings}
        return Traits(deterministic=settings.get("deterministic", True), **given)

    def tasks(self, seed):
        return (Task("?", str(number % 10), state=str(number)) for number in range(300))

    def episode(self, task):
        return Guess(task, self.settings)

    def solution(self, task):
        return script(task.expected)
"""


def guessing_recipe(**settings):
    recipe = tiny_recipe()
    changes = {
        "environment": TaskSource(adapter="guessing", name="digit", label="Guessing", settings=settings),
        "grader": recipe.grader.model_copy(update={"kind": "environment"}),
        "prompt": recipe.prompt.model_copy(update={"max_turns": 3}),
    }
    return recipe.model_copy(update=changes)
