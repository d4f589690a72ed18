"""Judges and rivals on a real console and worker, with a tiny model and a scripted server."""

import io
import json
import re
import signal
import threading
import zipfile
from contextlib import suppress
from decimal import Decimal

import psutil
import pytest
import torch

from tests.building.own import SUMS
from tests.journeys.test_recipe import HALF_THE_CORES, PATIENCE
from tests.support.chat_server import KEY, ChatServer, completion, judging
from tests.training.tiny import END, SHAPE, SYMBOLS, tiny_policy

pytestmark = pytest.mark.timeout(2 * PATIENCE)


def solve(body):
    if "response_format" in body:
        return judging(lambda criterion, reply: reply[0].isdigit() and (criterion == 1 or len(reply) < 4))(body)
    return completion(str(sum(map(int, re.findall(r"\d+", body["messages"][-1]["content"])))))


def save_terse_model(folder):
    """Its likeliest reply is 7. The greedy replies of random weights never end, and so would meet no judge."""
    policy = tiny_policy()
    for name, weight in policy.model.state_dict().items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weight.zero_()
    policy.model.model.embed_tokens.weight.data = torch.eye(len(SYMBOLS), SHAPE["hidden_size"])
    head, colon = policy.model.lm_head.weight.data, SYMBOLS.index(":")
    head[END], head[END, colon], head[SYMBOLS.index("7"), colon] = 0.7, 0, 0.5
    policy.model.save_pretrained(folder)
    policy.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def live(consoles, tmp_path_factory):
    with ChatServer(solve) as server:
        model = save_terse_model(tmp_path_factory.mktemp("tiny"))
        env = {"HELDOUT_INPUT_FOLDERS": f"tiny={model}", "HELDOUT_ENDPOINT_HOSTS": server.host}
        stack = consoles.make(*HALF_THE_CORES, "--price-per-hour", "3.6", env=env).start()
        for name in ("big", "small"):
            assert stack.api.post("endpoints/", json=server.endpoint(name)).status_code == 201
        table = tmp_path_factory.mktemp("tasks") / "sums.csv"
        table.write_text("question,answer\n" + "".join(f"{question},{answer}\n" for question, answer in SUMS))
        assert stack.heldout("tasks", "upload", table).returncode == 0
        yield stack, server
        consoles.destroy(stack)


@pytest.fixture
def stack(live):
    return live[0]


@pytest.fixture
def server(live):
    live[1].answer, live[1].requests = solve, []
    return live[1]


def rivals(stack, limit):
    sides = {"base": {"endpoint": "small"}, "candidate": {"endpoint": "big"}}
    settings = {"tasks": 12, "max_new_tokens": 20, "system": ""}
    return stack.api.launch(**sides, environment="sums", settings=settings, spending_limit=limit)


def token_cost(stack, run):
    charges = [each for each in stack.api.rows("spending/charges/") if each["run"] == run["id"]]
    assert sum(Decimal(each["amount"]) for each in charges) == Decimal(run["cost"]) <= Decimal(run["spending_limit"])
    return sum(Decimal(each["amount"]) for each in charges if each["endpoint"])


def test_two_endpoints_are_compared_with_cost_and_errors_and_no_key(stack, server, tmp_path):
    def answer(body):
        if body["model"] == "big-model":
            return solve(body)
        return (400, f"Bad {KEY}") if body["messages"] == server.requests[0]["messages"] else completion(f"0 {KEY}")

    server.answer = answer
    options = ("--base", "endpoint:small", "--candidate", "endpoint:big", "--environment", "sums", "--tasks", 12)
    done = stack.heldout("evaluate", *options, "--max-new-tokens", 20, "--spending-limit", 5, "--follow")
    assert done.returncode == 0 and "endpoint:big: score 1, $0.240000 for 12 attempts" in done.stdout, done
    run = stack.api.rows("runs/")[0]
    comparison = stack.api.comparison(run)
    assert [comparison[name] for name in ("verdict", "trust", "pairs", "missing")] == ["improved", "verified", 11, 1]
    assert [(side["errors"], side["cost"]) for side in comparison["sides"]] == [(1, 0.22), (0, 0.24)]
    assert token_cost(stack, stack.api.run(run)) == Decimal("0.46")

    assert stack.heldout("export", run["id"], "--output", tmp_path / "run.zip").returncode == 0
    assert stack.heldout("verify", tmp_path / "run.zip").returncode == 0
    with zipfile.ZipFile(io.BytesIO((tmp_path / "run.zip").read_bytes())) as bundle:
        signed = b"".join(map(bundle.read, bundle.namelist())).decode(errors="replace")
    assert "big-model" in signed and "[secret]" in signed and KEY not in signed + stack.logs()


def test_a_server_that_reports_no_usage_stops_the_run_at_its_limit(stack, server):
    first_is_saved = threading.Event()

    def answer(body):
        if len(server.requests) > 1:
            first_is_saved.wait(PATIENCE)
        return completion("1", usage=None)

    server.answer = answer
    run = rivals(stack, "2")
    # What is paid for must not wait for the rest of its batch, which the limit never allows.
    stack.api.wait(run, lambda _: any(each["outcome"] for each in stack.api.rows(f"runs/{run['id']}/attempts/")))
    first_is_saved.set()
    run = stack.api.wait(run)
    assert (run["status"], run["reason"]) == ("stopped", "spending_limit")
    assert 1 <= len(server.requests) <= 5 and token_cost(stack, run) > Decimal("0.33") * len(server.requests)
    assert "A request to small could cost" in stack.api.log(run)


def test_a_request_in_flight_at_a_crash_stays_charged(stack, server):
    asked, over = threading.Event(), threading.Event()

    def hang(body):
        asked.set()
        over.wait(PATIENCE)

    server.answer = hang
    run = rivals(stack, "5")
    assert asked.wait(PATIENCE)
    # An earlier run's supervisor may still be ending.
    for process in stack.processes():
        with suppress(psutil.Error):
            if "workers.supervisor" in (words := process.cmdline()) and words[-1].endswith(run["id"]):
                process.send_signal(signal.SIGKILL)
    run = stack.api.wait(run, lambda now: now["concluded_at"])
    over.set()
    assert (run["status"], len(server.requests)) == ("lost", 1) and token_cost(stack, run) > Decimal("0.33")


def test_grade_gives_a_judges_agreement_within_a_limit(stack, server, tmp_path):
    (tmp_path / "judge.toml").write_text('[[grader.parts]]\nkind = "judge"\nmodel = "endpoint:big"\nrubric = "A sum"')
    labels = [("2", "passed"), ("two", "passed"), ("no", "failed"), ("3", "passed")]
    lines = (json.dumps({"prompt": "1+1=", "reply": reply, "outcome": known}) for reply, known in labels)
    (tmp_path / "labels.jsonl").write_text("\n".join(lines))
    command = ("grade", tmp_path / "labels.jsonl", "--grader", tmp_path / "judge.toml", "--spending-limit")
    assert stack.heldout(*command, "1").stdout.count("could cost") == 4 and server.requests == []
    done = stack.heldout(*command, "10")
    assert "3 of 4 known outcomes: 0 wrongly passed, 1 wrongly failed" in done.stdout and "$0.08" in done.stderr
