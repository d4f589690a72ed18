"""A real warm start, what a user then does with its model, and the stock TRL example's verdict. `-s` shows figures."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from recipes.usage import PORT
from scripts.install_vllm_cpu import PYTHON
from tests.support.commands import HELDOUT, ROOT, run_command, shell_environment
from tests.support.runs import QUICKSTART
from tests.support.waiting import wait_until

HOUR = 3600
pytestmark = pytest.mark.timeout(2 * HOUR)

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = ["--spending-limit", "5", "--follow"]
SCORED = ["--environment", QUICKSTART, "--tasks", "100"]
RECIPE = {
    "id": "warm-sums",
    "environment": {"catalog": "reasoning-gym.chain_sum"},
    "warm_start": {"source": "solutions", "examples": 96},
    "qualification": {"tasks": 4, "steps": 1},
}
ON_A_SMALL_CPU = "--dtype float32 --enforce-eager --max-model-len 512 --max-num-seqs 4"
VLLM_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


class User:
    def __init__(self, stack, folder):
        self.api, self.folder = stack.api, folder
        self.env = shell_environment(folder / "data", HELDOUT_URL=stack.url, HELDOUT_TOKEN=stack.token)

    def run(self, *command):
        done = run_command(*command, env=self.env, cwd=self.folder, timeout=HOUR)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def heldout(self, command, *args):
        return json.loads(self.run(HELDOUT, command, "--json", *args))


@pytest.fixture(scope="module")
def user(consoles, tmp_path_factory):
    stack = consoles.make().start()
    yield User(stack, tmp_path_factory.mktemp("project"))
    consoles.destroy(stack)


@pytest.fixture(scope="module")
def warm(user):
    recipe = user.api.post("recipes/", json=RECIPE).json()["id"]
    user.api.comparison(user.api.post(f"recipes/{recipe}/qualify/").json(), HOUR)
    return user.heldout("launch", recipe, "--tasks", "100", "--steps", "5", *LIMIT)


@pytest.fixture(scope="module")
def snippets(user, warm):
    found = user.api.read(f"runs/{warm['id']}/model/")["adapter"]["snippets"]
    user.run(HELDOUT, *shlex.split(found["pull"])[1:])
    return found


@pytest.fixture(scope="module")
def reply(user, snippets):
    return user.run(sys.executable, "-c", snippets["peft"]).removesuffix("\n")


def verified(name, run):
    comparison = run["comparison"]
    print(f"\n{name}, {run['started_at']} to {run['finished_at']}: {comparison['verdict']}. {comparison['summary']}")
    assert (comparison["trust"], comparison["pairs"], comparison["missing"]) == ("verified", 100, 0)
    return comparison


def test_a_warm_start_is_scored_apart_from_grpo(warm):
    comparison = verified("Warm start and GRPO", warm)
    stages = comparison["warm_start"]
    print(stages)
    assert stages["supervised"]["difference"] + stages["grpo"]["difference"] == pytest.approx(comparison["difference"])


def test_the_stock_trl_examples_checkpoint_gets_a_verified_verdict(user, tmp_path):
    shutil.copy(ROOT / "examples/train_grpo.py", tmp_path)
    command = ["python", "train_grpo.py", "--steps", "2", "--tasks", "8"]
    trained = user.heldout("run", "--code", tmp_path, "--output", "trained/**", *LIMIT, "--", *command)
    run = user.heldout("evaluate", "--base", BASE, "--candidate", f"run:{trained['id']}/trained", *SCORED, *LIMIT)
    assert verified("Stock TRL after 2 steps", run)["warning_codes"][-1] == "training_data_unchecked"


def test_weights_that_a_worker_merged_score_about_like_their_adapter(user, warm):
    merged = user.heldout("merge", warm["id"], *LIMIT)
    comparison = verified("Merged", user.heldout("evaluate", "--candidate", f"run:{merged['id']}", *SCORED, *LIMIT))
    assert comparison["baseline_score"] == warm["comparison"]["baseline_score"]
    assert comparison["evaluation_score"] == pytest.approx(warm["comparison"]["evaluation_score"], abs=0.1)


def test_the_snippets_for_peft_and_vllm_give_the_same_trained_reply(user, snippets, reply):
    assert PYTHON.exists(), "`make acceptance` installs vLLM."
    # The base model answers in a sentence.
    assert reply.removeprefix("-").isdecimal()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    serve = snippets["vllm_serve"].replace(f"--port {PORT}", f"--port {port}")
    request = ["sh", "-c", snippets["vllm_request"].replace(f":{PORT}/", f":{port}/")]
    env = user.env | VLLM_VARIABLES | {"PATH": f"{PYTHON.parent}{os.pathsep}{user.env['PATH']}"}
    log = user.folder / "vllm.log"
    with log.open("wb") as output:
        options = {"env": env, "cwd": user.folder, "stdout": output, "stderr": output, "start_new_session": True}
        server = subprocess.Popen(["sh", "-c", f"{serve} {ON_A_SMALL_CPU}"], **options)
    try:
        wait_until(lambda: server.poll() is not None or "startup complete" in log.read_text(), HOUR, log.read_text)
        assert server.poll() is None, log.read_text()
        answer = wait_until(lambda: run_command(*request, env=env).stdout, 300, log.read_text)
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    print(f"\nPEFT: {reply!r}; vLLM: {answer}")
    assert json.loads(answer)["choices"][0]["message"]["content"] == reply
