"""The verifier and the check of a task, in real sandboxes."""

from collections import Counter
from itertools import islice

import pytest

from environments.adapters.harbor.adapter import HarborEnvironment, harbor_task
from environments.episodes import Split
from environments.harbor.folders import read_task
from environments.harbor.suite.__main__ import write_task
from environments.harbor.suite.generator import FAMILIES, LEVELS, generate
from environments.harbor.task import Unsupported
from environments.harbor.trials import Trials, proven
from environments.harnesses.sandbox import SandboxError, SandboxSpec
from environments.splits import scored_tasks, training_tasks
from tests.harbor.builders import FETCH, REWARD, STEPS, read, serving

TEST, SOLUTION = "tests/test.sh", "solution/solve.sh"
JSON_REWARD = "/logs/verifier/reward.json"


def judged(task, agent="true"):
    seen = []

    def work(sandbox, turn):
        seen.append(sandbox.run(agent, 60, turn.env).output)

    return Trials().play(task, SandboxSpec(), work).judgement, "".join(seen)


def flaw_of(task):
    try:
        proven(task, SandboxSpec(), Trials())
    except Unsupported as flaw:
        return str(flaw)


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
        ({"environment/Dockerfile": "FROM a\nRUN apt-get install -y no-such"}, "Its Dockerfile's RUN apt-get install"),
        ({"environment/docker-compose.yaml": "services: {}"}, "It needs what bubblewrap lacks"),
    ],
)
def test_an_unsound_task_gets_a_reason(tmp_path, changes, flaw):
    assert flaw_of(read(tmp_path, changes)).startswith(flaw)


def test_a_dockerfile_is_carried_out_on_the_workers_programs(tmp_path):
    dockerfile = """FROM ubuntu:24.04
ARG NAME=in
ENV PATH=/data/bin:$PATH
RUN apt-get update && apt-get install -y --no-install-recommends bash && rm -rf /var/lib/apt/lists/*
COPY ${NAME}.txt /etc/seed
RUN mkdir /data /data/bin && printf 'cat /etc/seed' > /data/bin/seed && chmod +x /data/bin/seed
WORKDIR /work
RUN seed > in.txt
"""
    task = read(tmp_path, {"environment/Dockerfile": dockerfile})
    assert flaw_of(task) is None
    assert judged(task, "pwd; seed; cat in.txt")[1] == "/work\nplum\nplum\n"


@pytest.mark.parametrize(("agent", "reward", "steps"), [("true", 0, 1), ("touch one", 0.5, 2), ("touch one two", 1, 2)])
def test_steps_are_averaged_and_end_below_their_least_reward(tmp_path, agent, reward, steps):
    task = read(tmp_path, STEPS)
    judgement, seen = judged(task, f"{agent}; echo step; ls /tests; cat given 2>/dev/null")
    assert (judgement.reward, seen) == (reward, "step\n" if steps == 1 else "step\nstep\nset up\n")


def test_a_task_reaches_only_what_it_declares_and_the_operator_has_opened(tmp_path, monkeypatch):
    toml = "[environment]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['127.0.0.2', '127.0.0.3']\n"
    toml += "[verifier]\nnetwork_mode = 'no-network'"
    with serving("127.0.0.2") as opened, serving("127.0.0.3") as private, serving("127.0.0.4") as undeclared:
        monkeypatch.setenv("HELDOUT_SANDBOX_HOSTS", "127.0.0.2,127.0.0.4")
        changes = {"task.toml": toml, TEST: f"{FETCH} {opened}; echo 0 > {REWARD}"}
        agent = f"{FETCH} {opened} {private} {undeclared}"
        assert judged(read(tmp_path, changes), agent)[1].split() == ["unreachable"] * 3
        task = read(tmp_path, changes, networked=True)
        with pytest.raises(SandboxError, match="this worker gives tasks none"):
            judged(task, agent)
        monkeypatch.setenv("HELDOUT_TASK_NETWORK", "true")
        judgement, seen = judged(task, agent)
    assert (seen.split(), judgement.reason.split()[-1]) == (["200", "403", "403"], "unreachable")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_of_the_suite_is_sound_as_a_harbor_folder(tmp_path, family):
    task = generate(family, "0-0")
    write_task(task, tmp_path)
    written = read_task(tmp_path, tmp_path, task.name)
    # A folder must name a base image, where a generated task takes the recipe's.
    assert written.image == "debian:stable-slim"
    assert written.model_copy(update={"image": None}).content_digest == task.content_digest
    assert flaw_of(task) is None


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
