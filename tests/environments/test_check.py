"""The environment check, against an adapter that is unsound in one way at a time."""

import json
import re

import pytest

from environments.check import check_environment, learnable
from environments.host.client import HostedEnvironment
from runs.protocol.vocabulary import Outcome
from tests.support.adapters import install_adapter
from tests.support.commands import HELDOUT, ROOT, run_command, shell_environment

PASSED, FAILED, ERROR = (Outcome.PASSED, 1.0), (Outcome.FAILED, 0.0), (Outcome.ERROR, None)


def remarks(hosted):
    report = check_environment(hosted, sample=12, max_turns=3)
    return {each.key: (each.result, each.detail) for each in report.findings if each.result != "passed"}


def test_a_sound_environment_passes(toy):
    assert remarks(toy(tasks=300)) == {}


@pytest.mark.parametrize(
    ("settings", "key", "result", "words"),
    [
        ({"passes": "text == secret != '103'"}, "right", "failed", "1 of 12 right answers did not pass"),
        ({"passes": "text in secret"}, "junk", "failed", "12 of 24 empty and junk answers passed, '' among them"),
        ({"passes": "int(text) == int(secret)"}, "junk", "failed", "ended in an error, not a fail"),
        ({"passes": "secret in text"}, "near", "warning", "24 of 24 right answers that were cut off"),
        ({"passes": "text.isdigit()"}, "constant", "failed", "passed 12 of 12 tasks"),
        ({"secret": "['yes', 'no'][index % 2]"}, "constant", "warning", "'yes' passed 6 of 12 tasks (50%)"),
        ({"secret": "random.random()"}, "deterministic", "failed", "The same seed gave other tasks"),
        ({"reward": "random.random()"}, "deterministic", "failed", "12 of 32 episodes went differently"),
        ({"traits": {"deterministic": False}}, "deterministic", "warning", "runs are not replayed"),
        ({"tasks": 30}, "distinct", "warning", "It has 30 distinct tasks"),
        ({"name": "unsolved"}, "right", "skipped", "No right answer is known"),
    ],
)
def test_each_fault_is_found_and_named(toy, settings, key, result, words):
    found, detail = remarks(toy(**{"tasks": 40} | settings))[key]
    assert found == result
    assert words in detail


def test_junk_is_tried_through_the_tools_too(tmp_path, monkeypatch):
    source = """
        class Adapter(Environment, Episode):
            def __init__(self, *_): pass
            def tasks(self, seed): return (Task(str(number), "") for number in range(3))
            def episode(self, task): return self
            def start(self): return [{"role": "user", "content": "Submit the password."}]
            def tools(self):
                parameters = {"properties": {"password": {"type": "string"}}, "required": ["password"]}
                return [{"type": "function", "function": {"name": "submit", "parameters": parameters}}]
            def step(self, reply):
                return Judgement(Outcome.PASSED if reply.tool_calls else Outcome.FAILED, 0.0, None, "")
    """
    install_adapter(tmp_path, monkeypatch, "lax", source)
    with HostedEnvironment("lax", "any") as hosted:
        assert remarks(hosted)["junk"] == ("failed", "6 of 12 empty and junk answers passed, 'submit' among them.")


@pytest.mark.parametrize(
    ("groups", "result", "words"),
    [
        ([[PASSED, FAILED, ERROR], [FAILED, FAILED]], "passed", "1 of 4 sampled attempts passed"),
        ([[PASSED, PASSED], [PASSED, ERROR]], "warning", "harder tasks"),
        ([[PASSED, PASSED], [FAILED, FAILED]], "warning", "rewards differed in 0 of 2 groups"),
        ([[FAILED, (Outcome.FAILED, 0.5)]], "warning", "may never reach a pass"),
        ([[ERROR, ERROR]], "skipped", "No sampled attempt"),
    ],
)
def test_there_is_something_to_learn_only_where_a_groups_rewards_differ(groups, result, words):
    finding = learnable(groups)
    assert finding.result == result
    assert words in finding.detail


@pytest.mark.slow
def test_the_command_gives_its_verdict_in_words_json_and_its_exit_status(tmp_path):
    def check(*words):
        return run_command(HELDOUT, "environments", "check", "reasoning_gym", *words, env=shell_environment(tmp_path))

    sound = check("chain_sum", "--settings", '{"max_terms": 3}', "--grader", '{"kind": "last_number"}')
    assert (sound.returncode, sound.stdout.splitlines()[-1]) == (0, "Sound."), sound.stderr
    assert "passed  Right answers pass. All 50 right answers passed." in sound.stdout
    unsound = check("puzzle24", "--tasks", "10", "--json")
    assert (unsound.returncode, json.loads(unsound.stdout)["sound"]) == (1, False)
    refused = check("chain_sum", "--settings", '{"min_terms": 0}')
    assert (refused.returncode, refused.stderr) == (2, "chain_sum refuses its settings: min_terms must be positive\n")


def test_the_manuals_adapter_is_sound(tmp_path, monkeypatch):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "environments.md").read_text("utf-8"), re.DOTALL)[1]
    install_adapter(tmp_path, monkeypatch, "guessing", f"{source}\nAdapter = Guessing\n")
    with HostedEnvironment("guessing", "numbers") as hosted:
        assert {finding.result for finding in check_environment(hosted).findings} == {"passed"}
