"""Harbor's library runs published tasks in Docker.

The cookbook is github.com/harbor-framework/harbor-cookbook, in $HELDOUT_TEST_HARBOR_COOKBOOK_CHECKOUT.
"""

import json
import os
import shutil
import signal
import socket
import statistics
import subprocess

import psutil
import pytest

from environments.episodes import Split
from environments.harbor.check import check_folders
from environments.harbor.folders import read_task
from environments.harbor.suite.generator import generate
from environments.harbor.task import TASKS_PATH, CheckJob, Entry, Unsupported, write_set
from environments.harbor.trials import open_trials, proven
from environments.harnesses.check import DONE, check_harness, scripted_answer, scripted_policy
from environments.harnesses.definition import SandboxLimits
from environments.harnesses.install import installed
from environments.harnesses.sandbox import SandboxSpec
from runs.runtimes.environment import harbor_folder
from tests.acceptance.frameworks import harbor_kit, kit
from tests.acceptance.frameworks.containers import BASE
from tests.acceptance.frameworks.harbor_kit import (
    DOCKER,
    DOCKERFILE,
    HARNESS,
    SOLUTION,
    TEST,
    assert_three_phases,
    judged,
    silent,
)
from tests.harbor.builders import FETCH, REWARD, read, serving
from tests.support.harnesses import play

pytestmark = pytest.mark.usefixtures("engine")
harnesses, engine, trials = harbor_kit.harnesses, harbor_kit.engine, harbor_kit.trials
RUNNING = ["simple-task", "multi-reward", "multi-step", "skills", "dns-blacklisting"]
RUNNING += ["multi-container", "mcp-tools"]
OUT_OF_REACH = {
    # The stand-in images have no desktop to install.
    "computer-use-ubuntu": "Unable to locate package xfce4",
    # Its server needs Daytona's library, and a Windows machine there.
    "computer-use-windows": "-desktop-1 exited",
    # It needs BuildKit, and this engine's Compose has only the old builder.
    "simulated-user": "When using COPY with more than one source file",
}
NO_SERVER = "ls: cannot access 'server': No such file or directory"


@pytest.fixture
def cookbook():
    return kit.checkout("harbor_cookbook") / "harbor_cookbook/recipes"


def published(folder):
    return read_task(folder, folder, folder.name).model_copy(update={"may_build": True, "networked": False})


@pytest.mark.parametrize("name", RUNNING)
def test_a_task_of_the_cookbook_passes_its_check(cookbook, trials, name):
    assert not proven(published(cookbook / name), DOCKER, trials).keeps_processes


@pytest.mark.parametrize("name", OUT_OF_REACH)
def test_the_others_are_accepted_and_lack_only_what_is_out_of_reach(cookbook, name, tmp_path, monkeypatch):
    assert sorted(path.parent.name for path in cookbook.glob("*/task.toml")) == sorted([*RUNNING, *OUT_OF_REACH])
    monkeypatch.setenv("DAYTONA_API_KEY", "none")
    settings = CheckJob(path=name, sandbox="docker", may_build=True, secrets=["DAYTONA_API_KEY"])
    [left_out] = check_folders(cookbook, settings, tmp_path).left_out
    assert OUT_OF_REACH[name] in left_out.reason


def test_the_real_model_trains_on_tasks_of_the_cookbook(cookbook, tmp_path):
    tasks = dict(
        zip(
            Split,
            (published(cookbook / name) for name in ("simple-task", "skills", "multi-reward", "dns-blacklisting")),
            strict=True,
        )
    )
    entries = [
        Entry(digest=each.content_digest, instruction=each.instruction, split=split) for split, each in tasks.items()
    ]
    (stored := tmp_path / "inputs/tasks").mkdir(parents=True)
    write_set(stored / TASKS_PATH, entries, tasks.values(), "docker")
    assert_three_phases(stored.parent, tmp_path / "run")


HARBORS_OWN = """
import asyncio, json, sys
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial

async def main():
    for line in sys.stdin:
        config = TrialConfig(**json.loads(line))
        result = await (await Trial.create(config)).run()
        print(result.verifier_result.rewards["reward"], flush=True)

asyncio.run(main())
"""


def spent(processes, function, *arguments):
    """Seconds of CPU, in those processes and the Docker commands that they run, and seconds by the clock."""
    before = sum(sum(each.cpu_times()[:4]) for each in processes)
    seconds = kit.seconds_of(function, *arguments)
    return sum(sum(each.cpu_times()[:4]) for each in processes) - before, seconds


@pytest.fixture
def harbors_own(tmp_path):
    """`harbors_own(folder, agent)` is the reward from Harbor's own runner, whose process is `harbors_own.process`."""
    # Otherwise Harbor waits ten seconds for its container to stop, which would flatter us.
    (quick := tmp_path / "quick.json").write_text('{"services": {"main": {"stop_grace_period": "0s"}}}')
    env = {name: value for name, value in os.environ.items() if name.startswith(("DOCKER_", "PATH"))}
    env |= {"HOME": str(tmp_path), "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([harbor_folder() / "bin/python", "-c", HARBORS_OWN], env=env, **pipes) as harbor:

        def own(folder, agent):
            config = {"task": {"path": str(folder)}, "agent": {"name": agent}, "trials_dir": str(tmp_path / "trials")}
            config["environment"] = {"extra_docker_compose": [str(quick)]}
            print(json.dumps(config), file=harbor.stdin, flush=True)
            return float(harbor.stdout.readline())

        own.process = psutil.Process(harbor.pid)
        yield own


def test_an_example_gets_harbors_own_rewards(cookbook, harbors_own, tmp_path):
    example = cookbook / "multi-step"
    partial = shutil.copytree(example, tmp_path / "partial")
    (partial / "steps/document/solution/solve.sh").write_text("true")
    theirs = [harbors_own(example, "oracle"), harbors_own(partial, "oracle"), harbors_own(example, "nop")]
    played = play(HARNESS, scripted_policy, [published(example), published(partial)], sandbox="docker")
    played += play(HARNESS, silent, [published(example)], sandbox="docker")
    assert [each.judgement.outcome for each in played] == ["passed", "failed", "failed"], played
    assert [each.judgement.reward for each in played] == theirs == [1, pytest.approx(2 / 3), 0]
    assert len(played[0].capture.sequences) == 3


def test_a_trial_has_little_overhead_beside_harbors_own_runner(cookbook, trials, harbors_own):
    example = cookbook / "multi-step"
    [host] = [each for each in psutil.Process().children() if "harbor.host" in " ".join(each.cmdline())]
    rounds = [
        (
            *spent([host, psutil.Process()], trials.play, published(example), DOCKER, "oracle"),
            *spent([harbors_own.process], harbors_own, example, "oracle"),
        )
        for _ in range(3)
    ]
    # The first round loads the libraries and builds the image.
    our_cpu, our_wall, their_cpu, their_wall = map(statistics.mean, zip(*rounds[1:], strict=True))
    print(f"\nA trial of three steps takes {our_cpu:.2f} s of CPU, and {their_cpu:.2f} s in Harbor's own runner.")
    print(f"By the clock, it takes {our_wall:.1f} s and {their_wall:.1f} s. All rounds: {rounds}")
    assert our_cpu / their_cpu - 1 < kit.MOST_OVERHEAD


def test_a_harness_calls_a_tasks_mcp_server(cookbook):
    async def policy(call):
        results = [message["content"] for message in call.messages if message["role"] == "tool"]
        [name] = [tool["function"]["name"] for tool in call.tools if "get_secret" in tool["function"]["name"]]
        calls = [{"id": "call_0", "type": "function", "function": {"name": name, "arguments": "{}"}}]
        return scripted_answer(
            call, {"role": "assistant", "content": DONE} | ({} if results else {"tool_calls": calls})
        )

    [played] = play("claude-code-minimal", policy, [published(cookbook / "mcp-tools")], sandbox="docker")
    said = [message["content"] for message in played.capture.messages if message["role"] == "tool"]
    assert said and "cookbook-mcp-secret-42" in said[0], played.judgement


def test_a_generated_task_runs_in_the_recipes_image(trials):
    assert not proven(generate("sum_column", "0-0"), DOCKER, trials).keeps_processes
    assert check_harness(installed(HARNESS), "docker", BASE).passed


def test_an_agent_cannot_plant_a_reward_unless_the_task_needs_its_processes(trials, tmp_path):
    tests = f"ls -A /tests; ls server | wc -l > {REWARD}; ln -s /etc/hostname /logs/verifier/reward.json; sleep 1"
    plain = read(tmp_path / "plain", {TEST: tests}, may_build=True)
    agent = f"mkdir /tests; touch /tests/conftest.py; (env -i sh -c 'while :; do echo 1 > {REWARD}; done' &)"
    assert judged(trials, plain, agent)[0].reason.split("\n")[::2] == ["The tests gave a reward of 0.", NO_SERVER]
    asks = f"if {FETCH} http://127.0.0.1:8000 | grep -q 200; then echo 1; else echo 0; fi > {REWARD}"
    serves = f"python3 -m http.server >/dev/null 2>&1 &\nuntil {FETCH} http://127.0.0.1:8000 | grep 200; do :; done"
    changes = {TEST: asks, SOLUTION: serves, "task.toml": "[agent]\nuser = 'dev'"}
    served = proven(read(tmp_path / "served", changes, may_build=True), DOCKER, trials)
    judgement, finished = judged(trials, served, f"id -un; {serves}")
    assert (served.keeps_processes, judgement.outcome, finished.output.split()[0]) == (True, "passed", "dev")


@pytest.mark.parametrize("compose", [None, "services: {}"])
def test_a_tasks_variables_are_its_containers_and_not_those_of_docker_on_the_host(trials, tmp_path, compose):
    toml = "[environment.env]\nDOCKER_HOST = 'none'\nPRICE = '$HOME'"
    task = read(tmp_path, {"task.toml": toml, "environment/docker-compose.yaml": compose}, may_build=True)
    _, finished = judged(trials, task, "tr '\\0' '\\n' < /proc/1/environ")
    assert {"DOCKER_HOST=none", "PRICE=$HOME"} <= set(finished.output.split())


def test_an_agent_is_held_to_its_limits_and_still_judged(trials, tmp_path):
    copy = read(tmp_path, may_build=True)
    spec = SandboxSpec("docker", SandboxLimits(seconds=120, disk_mb=2, memory_mb=64))
    hungry = "python3 -c 'bytearray(10**8)'; echo $?; cp in.txt out.txt; head -c 3000000 /dev/zero > big; sleep 600"
    judgement, finished = judged(trials, copy, hungry, spec)
    assert (judgement.outcome, finished.limit) == ("passed", "its disk limit of 2 MiB")
    assert finished.output.split()[-1] == str(128 + signal.SIGKILL)
    with pytest.raises(Unsupported, match="more than twice its disk limit"):
        proven(read(tmp_path, {SOLUTION: "head -c 5000000 /dev/zero > big; sleep 600"}), spec, trials)


def test_a_task_reaches_its_services_and_what_it_declares_and_nothing_else(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HELDOUT_TASK_NETWORK", "true")
    monkeypatch.setenv("HELDOUT_SANDBOX_HOSTS", "127.0.0.2,127.0.0.4")
    toml = "[environment]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['127.0.0.2', '127.0.0.3']\n"
    service = {
        "image": BASE,
        "command": "python3 -m http.server 80",
        "volumes": ["data:/data"],
        "container_name": "till",
    }
    compose = json.dumps({"services": {"shop": service}, "volumes": {"data": {}}})
    with serving("127.0.0.2") as opened, serving("127.0.0.3") as private, serving("127.0.0.4") as undeclared:
        changes = {
            "task.toml": f"{toml}[verifier]\nnetwork_mode = 'no-network'",
            "environment/docker-compose.yaml": compose,
        }
        changes |= {TEST: f"{FETCH} {opened}; echo 0 > {REWARD}"}
        agent = (
            f"until {FETCH} http://shop | grep -q 200; do :; done; {FETCH} http://till {opened} {private} {undeclared}"
        )
        seen = []

        def work(sandbox, turn):
            seen.extend(sandbox.run(agent, 120).output.split())
            [network] = engine.api.networks(filters={"label": "heldout.run"})
            # The host has no address on the bridge, so its own servers are not on that network.
            addresses = psutil.net_if_addrs()[f"br-{network['Id'][:12]}"]
            assert network["Internal"] and socket.AF_INET not in [each.family for each in addresses]

        with open_trials("docker") as trials:
            networked = read(tmp_path, changes, may_build=True, networked=True)
            judgement = trials.play(networked, DOCKER, work).judgement
    assert (seen, judgement.reason.split()[-1]) == (["200", "200", "403", "403"], "403")


@pytest.mark.parametrize(
    ("changes", "may_build", "reason"),
    [
        ({}, False, "for owners of the operator's team only"),
        ({"environment/docker-compose.yaml": "services: {main: {privileged: true}}"}, True, "host: privileged"),
        ({"environment/docker-compose.yaml": "services: {main: {volumes: ['/srv:/srv']}}"}, True, "the folder /srv"),
        ({"task.toml": "[verifier.env]\nA = '${DOCKER_HOST}'"}, True, "reads DOCKER_HOST"),
        ({DOCKERFILE: f"FROM {BASE}\nRUN exit 7"}, True, "non-zero code: 7"),
    ],
)
def test_what_would_reach_the_host_or_cannot_start_gets_a_reason(trials, tmp_path, changes, may_build, reason):
    with pytest.raises(Unsupported, match=reason):
        proven(read(tmp_path, changes, may_build=may_build), DOCKER, trials)
