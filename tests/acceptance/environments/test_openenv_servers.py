"""Two of OpenEnv's own servers, unchanged, from the user's checkout of OpenEnv."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

from environments.episodes import Reply
from environments.host.client import HostedEnvironment, play, repeat
from tests.acceptance.environments.conftest import CHECKOUT
from tests.adapters.playing import assert_script_passes_and_silence_fails, calling, first, played, results
from tests.support.servers import EnvironmentServer

SUMS = {"dataset_name": "chain_sum", "size": 1, "dataset_config": {"max_terms": 2, "max_digits": 2}}


@contextmanager
def hosted(name, monkeypatch, grader=None, **settings):
    with EnvironmentServer("server.app:app", Path(os.environ[CHECKOUT], "envs", name)) as server:
        monkeypatch.setenv("HELDOUT_ENVIRONMENT_HOSTS", server.host)
        with HostedEnvironment("openenv", name, {"url": server.url, **settings}, grader) as environment:
            yield environment


def answer(episode):
    terms = re.findall(r"[+-]?\d+", episode.task.prompt.rpartition(":")[2].replace(" ", ""))
    return Reply(str(sum(map(int, terms))))


def test_reasoning_gym_env(monkeypatch):
    with hosted("reasoning_gym_env", monkeypatch, reset=SUMS, pass_at=1) as gym:
        tasks = first(gym, 20)
        assert len({task.id for task in tasks}) > 15
        assert results(play(gym, tasks, lambda going: list(map(answer, going)), 1)) == [("passed", 1.0)] * 20
        assert results(repeat(gym, tasks, Reply(""), 1)) == [("failed", 0.0)] * 20


def test_echo_env(monkeypatch):
    questions = [{"prompt": "How many letters has 'heldout'? Use a tool.", "expected": "7"}]
    with hosted("echo_env", monkeypatch, {"kind": "last_number"}, questions=questions) as echo:
        tasks = first(echo, 1)
        assert_script_passes_and_silence_fails(echo, tasks)
        episode = played(echo, tasks[0], calling(("echo_with_length", {"message": "heldout"})), "It has 7.")
    assert {tool["function"]["name"] for tool in episode.tools} == {"echo_message", "echo_with_length"}
    assert '"length":7' in episode.messages[2]["content"].replace(" ", "")
    assert results([episode]) == [("passed", 1.0)]
