"""The verifier and the check of a task, in real sandboxes."""

from collections import Counter
from itertools import islice

import pytest

from environments.adapters.harbor.adapter import HarborEnvironment, harbor_task
from environments.episodes import Split
from environments.harbor.folders import read_task
from environments.harbor.suite.__main__ import write_task
from environments.harbor.suite.generator import FAMILIES, LEVELS, generate
from environments.harbor.trial import flaw_of, task_sandbox, verify
from environments.harnesses.sandbox import SandboxSpec
from environments.splits import scored_tasks, training_tasks
from tests.harbor.builders import REWARD, read
from tests.support.docker_engine import IMAGE

TEST, SOLUTION = "tests/test.sh", "solution/solve.sh"
JSON_REWARD = "/logs/verifier/reward.json"


def judged(task, agent="true"):
    with task_sandbox(task, SandboxSpec()) as sandbox:
        seen = sandbox.run(agent, 60).output
        return verify(task, sandbox), seen


def test_the_agent_meets_neither_tests_nor_solution_and_cannot_plant_a_reward(tmp_path):
    task = read(tmp_path, {TEST: f"ls -A /tests; echo 0 > {REWARD}"})
    agent = (
        "find /tests /solution /app /heldout -type f; touch /tests/conftest.py /tests/.x; mkdir -p /logs/verifier; "
        f"echo 1 > {JSON_REWARD}; chmod 500 /logs/verifier; (while :; do echo 1 > {REWARD}; done 2>/dev/null &)"
    )
    judgement, seen = judged(task, agent)
    assert seen == "/app/in.txt\n"
    assert (judgement.outcome, judgement.reason) == ("failed", "The tests gave a reward of 0.\ntest.sh")


@pytest.mark.parametrize(
    ("script", "outcome", "reward"),
    [
        (f"echo 1 > {REWARD}; exit 3", "passed", 1),
        (f"""echo 1 > {REWARD}; echo '{{"a": 1, "b": 0}}' > {JSON_REWARD}""", "failed", 0.5),
        (f"""echo '{{"reward": 1, "speed": 0}}' > {JSON_REWARD}""", "passed", 1),
        ("exit 0", "error", None),
        (f": > {REWARD}", "error", None),
        (f"echo nan > {REWARD}", "error", None),
    ],
)
def test_only_the_reward_counts_and_a_missing_one_is_an_error(tmp_path, script, outcome, reward):
    judgement, _ = judged(read(tmp_path, {TEST: script}))
    assert (judgement.outcome, judgement.reward) == (outcome, reward)


@pytest.mark.parametrize(
    ("changes", "flaw"),
    [
        ({TEST: f"echo 1 > {REWARD}"}, "Doing nothing scores 1, and must score 0."),
        ({TEST: f"cat out.txt && echo 1 > {REWARD}"}, "Doing nothing gets no reward"),
        ({SOLUTION: "echo oops; exit 2"}, "Its solution scores 0, and must score 1."),
        ({TEST: f"uvx --version >/dev/null\necho 0 > {REWARD}"}, "Its scripts download tools"),
        ({TEST: "sleep 600", "task.toml": "[verifier]\ntimeout_sec = 0.1"}, "Its solution gets no reward"),
        ({"environment/Dockerfile": "FROM a\nRUN true"}, "Its Dockerfile does more than copy files"),
    ],
)
def test_an_unsound_task_gets_a_reason(tmp_path, changes, flaw):
    assert flaw_of(read(tmp_path, changes), SandboxSpec()).startswith(flaw)


def test_docker_builds_a_tasks_image(tmp_path, engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", engine.host)
    dockerfile = f"FROM {IMAGE}\nWORKDIR /work\nRUN echo built > in.txt"
    assert flaw_of(read(tmp_path, {"environment/Dockerfile": dockerfile}), SandboxSpec("docker")) is None
    broken = read(tmp_path, {"environment/Dockerfile": f"FROM {IMAGE}\nRUN exit 7"})
    assert "could not be built" in flaw_of(broken, SandboxSpec("docker"))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_of_the_suite_is_sound_as_a_harbor_folder(tmp_path, family):
    task = generate(family, "0-0")
    write_task(task, tmp_path)
    written = read_task(tmp_path, tmp_path, task.name)
    # A folder must name a base image, where a generated task takes the recipe's.
    assert written.image == "debian:stable-slim"
    assert written.model_copy(update={"image": None}).content_digest == task.content_digest
    assert flaw_of(task, SandboxSpec()) is None


def test_a_move_does_not_pass_for_a_copy():
    task = generate("copy_file", "0-0")
    assert judged(task, task.command.replace("cp", "mv", 1))[0].outcome == "failed"


@pytest.mark.parametrize("difficulty", LEVELS)
def test_the_suite_has_a_large_held_out_split_that_shares_no_instruction_with_training(difficulty):
    suite = HarborEnvironment("suite", {"difficulty": difficulty}, None)
    held_out, training = scored_tasks(suite, Split.HELD_OUT, 200), training_tasks(suite, 1, 500)
    assert {task.prompt for task in held_out}.isdisjoint(task.prompt for task in training)
    assert len(Counter(task.data["family"] for task in held_out)) == len(LEVELS[difficulty])
    assert harbor_task(held_out[0]).instruction == held_out[0].prompt


def test_one_instruction_is_one_task():
    suite, digests = HarborEnvironment("suite", {"families": ["count_errors"]}, None), {}
    tasks = list(islice(suite.tasks(0), 600))
    repeated = [task for task in tasks if sum(other.prompt == task.prompt for other in tasks) > 1]
    assert repeated
    for task in map(harbor_task, repeated):
        assert digests.setdefault(task.instruction, task.content_digest) == task.content_digest
