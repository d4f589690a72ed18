"""A third party's adapter that misbehaves on request."""

import pytest

from environments.episodes import Reply
from environments.host.client import HostedEnvironment
from tests.support.adapters import install_adapter

SOURCE = '''
import itertools, os, random, subprocess, threading, time

print("Loading...")
CLOSED, HEARD = [], []
ALL_FOUR = threading.Barrier(4)


class Adapter(Environment):
    """Guess a hidden number. A reply that begins with "!" is run, and its value is the next message."""

    @classmethod
    def declare(cls, name, settings):
        return Traits(**{"deterministic": True} | settings.get("traits", {}))

    def __init__(self, name, settings, grader):
        if name == "closed":
            raise EnvironmentFailure("The shop is closed.")
        self.name, self.settings = name, settings

    def refine(self, declared):
        return Traits(**vars(declared) | self.settings.get("refined", {}))

    def tasks(self, seed):
        for index in itertools.islice(itertools.count(), self.settings.get("tasks")):
            secret = str(eval(self.settings.get("secret", "index + 100")))
            yield Task("Guess.", secret, state=f"{index}")

    def episode(self, task):
        return Guess(task, self.settings)

    def solution(self, task):
        return None if self.name == "unsolved" else script(*self.settings.get("detour", []), task.expected)


class Guess(Episode):
    def __init__(self, task, settings):
        self.task, self.settings = task, settings

    def start(self):
        return self.task.opening

    def tools(self):
        return [{"type": "function", "function": {"name": "guess"}}]

    def step(self, reply):
        text = reply.tool_calls[0]["function"]["arguments"] if reply.tool_calls else reply.text
        secret = self.task.expected
        HEARD.append(text)
        if text.startswith("!"):
            value = eval(text[1:])
            return value if isinstance(value, Judgement) else Turn([{"role": "user", "content": str(value)}])
        if eval(self.settings.get("passes", "text == secret and not reply.truncated")):
            reward = eval(self.settings.get("reward", "1.0"))
            return Judgement(Outcome.PASSED, reward, text, "Right.", Turn([{"role": "user", "content": "Yes."}], 1.0))
        return Turn([{"role": "user", "content": "No."}], -0.25)

    def close(self):
        CLOSED.append(self.task.expected)
'''


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Opens the toy environment with the given settings."""
    install_adapter(tmp_path, monkeypatch, "toy", SOURCE)
    opened = []

    def open_toy(name="guess", **settings):
        opened.append(HostedEnvironment("toy", name, settings))
        return opened[-1]

    yield open_toy
    for hosted in opened:
        hosted.close()


def say(hosted, episodes, *texts):
    return hosted.step(episodes, [Reply(text) for text in texts])
