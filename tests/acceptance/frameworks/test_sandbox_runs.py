"""Runs with Docker and cloud sandboxes, on a console of their own. The cloud is a stand-in for E2B, on loopback."""

import json
import os
import subprocess
import time
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

import psutil
import pytest

from environments.harbor.suite.generator import generate
from environments.harbor.trials import open_trials
from environments.harnesses.sandbox import SandboxError, SandboxSpec
from runs.runtimes.environment import harbor_command
from tests.acceptance.frameworks import harbor_kit
from tests.acceptance.frameworks.containers import BASE
from tests.acceptance.frameworks.e2b_stand_in import E2B
from tests.acceptance.frameworks.harbor_kit import (
    DOCKERFILE,
    HARNESS,
    SOLUTION,
    leftovers,
)
from tests.harbor.builders import serving, task, write
from tests.support.harnesses import play
from tests.support.stack import Stack
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("engine")
harnesses, engine = harbor_kit.harnesses, harbor_kit.engine
# An hour of the default sandbox, with two cores and 2 GiB, then costs $3.60, and its 40 minutes to live $2.40.
PRICES, PER_SECOND, RESERVED = "e2b=1.2/0.6", Decimal("0.001"), Decimal("2.4")


@pytest.fixture(scope="module")
def e2b(engine):
    with E2B(engine) as e2b:
        yield e2b


@pytest.fixture(scope="module")
def console(engine, harnesses, e2b, tmp_path_factory):
    env = engine.variables | e2b.variables | {"HELDOUT_HARNESSES": str(harnesses), "HELDOUT_SANDBOX_PRICES": PRICES}
    stack = Stack(tmp_path_factory.mktemp("console") / "data", env=env | {"PATH": os.environ["PATH"]})
    try:
        yield stack.start()
    finally:
        print(stack.logs())
        stack.destroy()


def importing(console, folder, sandbox, limit, changes=None):
    """The command, and the id of its run."""
    before = console.sql("SELECT count(*) FROM runs_run")
    arguments = [write(folder, task(changes)), "--sandbox", sandbox, "--spending-limit", limit]
    command = console.foreground("harbor", "tasks", *arguments)
    command.wait_for(lambda: console.sql("SELECT count(*) FROM runs_run") != before)
    return command, str(console.sql("SELECT id FROM runs_run ORDER BY created_at DESC")[0][0])


def charged(console, run):
    wait_until(lambda: console.sql("SELECT 1 FROM runs_run WHERE id = %s AND released_at IS NOT NULL", run), 300)
    return sum(
        amount for (amount,) in console.sql("SELECT amount FROM runs_charge WHERE run_id = %s AND endpoint != ''", run)
    )


def test_cloud_sandboxes_are_billed_for_their_time_and_none_starts_that_the_limit_cannot_pay(console, e2b, tmp_path):
    command, run = importing(
        console,
        tmp_path / "a",
        "e2b",
        "3",
        {DOCKERFILE: f"FROM {BASE}\nWORKDIR /app", SOLUTION: "touch in.txt out.txt"},
    )
    assert command.wait(300) == 0, command.output
    assert [(each["timeout"], each["allow_internet_access"]) for each in e2b.created] == [(2400, False)] * 2
    assert not e2b.running and Decimal(e2b.seconds) * PER_SECOND <= charged(console, run) < RESERVED / 4
    command, run = importing(console, tmp_path / "b", "e2b", "2")
    assert command.wait(300) != 0 and "spending" in command.output, command.output
    assert (len(e2b.created), charged(console, run)) == (2, 0)


@pytest.mark.parametrize("ending", ["stop", "crash"])
@pytest.mark.parametrize("sandbox", ["e2b", "docker"])
def test_no_sandbox_outlasts_its_run(console, engine, e2b, tmp_path, sandbox, ending):
    sleep = ["sleep", str(time.time_ns() % 10**6 + 10**6)]
    changes = {SOLUTION: " ".join(sleep)}
    if sandbox == "docker":
        service = {"image": BASE, "command": "sleep infinity", "volumes": ["data:/data"]}
        changes["environment/docker-compose.yaml"] = json.dumps(
            {"services": {"side": service}, "volumes": {"data": {}}}
        )
    _, run = importing(console, tmp_path, sandbox, "3", changes)
    wait_until(lambda: any(each.info["cmdline"] == sleep for each in psutil.process_iter(["cmdline"])), 300)
    if ending == "stop":
        assert console.heldout("stop", run).returncode == 0
    else:
        next(each for each in console.processes() if "runs.runtimes.keeper" in each.cmdline()).kill()
    cost = charged(console, run)
    wait_until(lambda: not (e2b.running or leftovers(engine)), 300)
    if sandbox == "e2b":
        # What was not given back stays charged.
        assert cost == RESERVED if ending == "crash" else 0 < cost <= RESERVED


def test_a_harness_in_the_cloud_reaches_the_model_through_the_worker(e2b, monkeypatch):
    for name, value in e2b.variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SandboxError, match="only within a run"), open_trials("e2b") as trials:
        trials.play(generate("copy_file", "0-0"), SandboxSpec("e2b", image=BASE), "nop")
    with serving("127.0.0.1") as gateway:
        monkeypatch.setenv("HELDOUT_GATEWAY", gateway)
        [played] = play(HARNESS, sandbox="e2b", image=BASE)
    assert (played.judgement.outcome, played.capture.sequences[0].replies) == ("passed", 2), played.judgement
    assert not e2b.running


class NoRoom(BaseHTTPRequestHandler):
    """Daytona's API, as far as a refusal to make a sandbox."""

    def do_POST(self):
        self.server.asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer(403, {"message": "No room."})

    def do_GET(self):
        self.server.asked.append(unquote(self.path))
        self.answer(200, {"items": [], "nextCursor": None})

    def answer(self, status, content):
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


def test_daytona_is_asked_for_a_sandbox_that_expires_and_can_be_found_again(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), NoRoom) as daytona, serving("127.0.0.1") as gateway:
        daytona.asked = []
        Thread(target=daytona.serve_forever, daemon=True).start()
        variables = {"DAYTONA_API_KEY": "key", "DAYTONA_API_URL": f"http://127.0.0.1:{daytona.server_port}"}
        for name, value in (variables | {"HELDOUT_GATEWAY": gateway, "HELDOUT_RUN_ID": "the-run"}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(SandboxError, match="No room"), open_trials("daytona") as trials:
            trials.play(generate("copy_file", "0-0"), SandboxSpec("daytona", image=BASE), "nop")
        daytona.shutdown()
    made, listed = next(each for each in daytona.asked if isinstance(each, dict)), daytona.asked[-1]
    assert (made["ttlMinutes"], made["networkBlockAll"], made["cpu"], made["memory"]) == (40, True, 2, 2)
    assert made["labels"]["heldout-run"] == "the-run" and made["labels"]["harbor.session_id"] in listed


MODAL = """
import json, pathlib, sys, types
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths
from environments.harbor.host import cloud, session

Fields, here = types.SimpleNamespace, pathlib.Path.cwd()
session.current.set(Fields(request=Fields(seconds=600), settings=Fields(run_id="the-run")))
options = {"trial_paths": TrialPaths(here), "task_env_config": EnvironmentConfig(docker_image="debian")}
made = cloud.Modal(here, "task", session_id="trial", override_cpus=2, override_memory_mb=64, **options)
size = [made._cpu_config(), made._memory_config()]
print(json.dumps([made._sandbox_timeout, made._sandbox_labels()["heldout-run"], *size]))
"""


def test_modals_environment_is_made_with_a_timeout_a_tag_and_no_room_to_burst(tmp_path):
    """Its API has no stand-in here, so nothing is started."""
    (tmp_path / "making.py").write_text(MODAL)
    python, *options, start = harbor_command("making")
    words = [python, *options, f"import sys; sys.path.append('.'); {start}"]
    done = subprocess.run(words, cwd=tmp_path, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert json.loads(done.stdout or "null") == [2400, "the-run", [2, 2], [64, 64]], done.stderr
