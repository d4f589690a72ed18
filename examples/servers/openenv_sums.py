"""An OpenEnv server that asks for a sum, and allows a second try. It is the one that `openenv-sums-135m` trains on.

python examples/servers/openenv_sums.py
"""

import re
from random import Random

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

TRIES = 2


class Answer(Action):
    answer: str


class Question(Observation):
    question: str


class Sums(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    total, tries = 0, 0

    def reset(self, seed: int | None = None, largest: int = 9) -> Question:
        numbers = Random(seed)
        first, second = numbers.randint(0, largest), numbers.randint(0, largest)
        self.total, self.tries = first + second, 0
        return Question(question=f"What is {first} + {second}?")

    def step(self, action: Answer) -> Question:
        self.tries += 1
        if re.findall(r"\d+", action.answer)[-1:] == [str(self.total)]:
            return Question(question="Right.", reward=1.0, done=True)
        return Question(question="That is wrong. Try again.", reward=0.0, done=self.tries >= TRIES)

    @property
    def state(self) -> State:
        return State(step_count=self.tries)


app = create_fastapi_app(Sums, Answer, Question, max_concurrent_envs=16)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=8101)
