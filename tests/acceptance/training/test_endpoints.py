"""A real vLLM server on loopback, as a rival and as a judge, and the same model as a local judge."""

import json
import os
import socket
import subprocess
from decimal import Decimal

import httpx
import pytest

from console.services.service import kill_group
from recipes.definition import find_recipe
from scripts.install_vllm_cpu import PYTHON
from tests.support.chat_server import KEY
from tests.support.waiting import wait_until
from training.download import download_model

pytestmark = pytest.mark.timeout(3600)
MODEL = find_recipe("arithmetic-135m").model
TASKS = 8
LABELLED = [("Paris is the capital of France.", "passed"), ("I would rather not say.", "failed")]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    assert PYTHON.exists(), "`make acceptance` installs vLLM."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    home = tmp_path_factory.mktemp("vllm")
    env = {"HOME": str(home), "PATH": f"{PYTHON.parent}:{os.defpath}", "OMP_NUM_THREADS": "1", "VLLM_API_KEY": KEY}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    env |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [PYTHON, "-I", "-m", "vllm.entrypoints.cli.main", "serve", download_model(MODEL), "--enforce-eager"]
    command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=smol", "--dtype=float32"]
    command += ["--max-model-len=2048", "--max-num-seqs=16"]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, env=env, cwd=home, stdout=log, stderr=log, start_new_session=True)

    def is_up():
        assert server.poll() is None, (home / "log").read_text()[-4000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0 and "startup complete" in (home / "log").read_text()

    try:
        wait_until(is_up, 1200, "vLLM to start")
        yield f"127.0.0.1:{port}"
    finally:
        kill_group(server.pid)
        server.wait()


@pytest.fixture(scope="module")
def stack(consoles, vllm):
    stack = consoles.make("--slots", 2, env={"HELDOUT_ENDPOINT_HOSTS": vllm}).start()
    prices = ("--model", "smol", "--input-price", "2", "--output-price", "8")
    for name, key in (("smol", KEY), ("locked", "not-the-right-key")):
        added = stack.heldout("endpoint", "add", name, f"http://{vllm}/v1", *prices, "--secret", key)
        assert added.returncode == 0, added.stderr
    yield stack
    consoles.destroy(stack)


def served_tokens(vllm):
    lines = httpx.get(f"http://{vllm}/metrics", trust_env=False).text.splitlines()
    names = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    return [int(float(next(line for line in lines if line.startswith(name)).split()[-1])) for name in names]


def test_a_served_model_ties_with_its_own_weights_and_is_billed_what_it_served(stack, vllm):
    body = {"candidate": {"endpoint": "smol"}, "environment": "arithmetic-135m", "settings": {"tasks": TASKS}}
    comparison = stack.api.comparison(run := stack.api.launch(**body), 1800)
    assert (comparison["trust"], comparison["pairs"]) == ("verified", TASKS), stack.api.log(run)
    local, served = comparison["sides"]
    print(json.dumps(comparison["sides"], indent=1))
    assert local["prompt_tokens"] == served["prompt_tokens"] and comparison["fixed"] + comparison["regressed"] <= 1
    [charge] = [each for each in stack.api.rows("spending/charges/") if each["endpoint"]]
    prompt, completion = served_tokens(vllm)
    assert (charge["prompt_tokens"], charge["completion_tokens"]) == (prompt, completion)
    assert Decimal(charge["amount"]) == Decimal(2 * prompt + 8 * completion) / 10**6


@pytest.mark.parametrize("model", ["endpoint:smol", MODEL.id, "endpoint:locked"])
def test_a_real_models_judgements_can_be_read(stack, tmp_path, model):
    part = f'kind = "judge"\nmodel = "{model}"\nmax_tokens = 512\ncriteria = ["It names the right city."]'
    (tmp_path / "judge.toml").write_text(f"[[grader.parts]]\n{part}")
    lines = [{"prompt": "What is the capital of France?", "reply": said, "outcome": known} for said, known in LABELLED]
    (tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, lines)))
    done = stack.heldout("grade", tmp_path / "labels.jsonl", "--grader", tmp_path / "judge.toml", "--json", timeout=900)
    print(done.stdout, done.stderr)
    for result in json.loads(done.stdout)["results"]:
        if model == "endpoint:locked":
            assert result["outcome"] == "error" and "does not accept the key" in result["reason"]
        else:
            assert result["outcome"] in ("passed", "failed") and "It names the right city. — " in result["reason"]
