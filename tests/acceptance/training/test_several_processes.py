"""A recipe of two GPUs, as two CPU processes with a tiny model: stops, limits, deaths and a second machine."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from recipes.compile import JOB_COMMAND, JOB_ENVIRONMENT
from recipes.definition import Model
from tests.building.own import SMALL, save_tiny_model
from tests.building.test_jobs import GRADER
from tests.support.jobs import processes_of
from tests.support.waiting import wait_until
from tests.training.jobs import Finished, request_for
from tests.training.tiny import tiny_recipe

HOUR = 3600
pytestmark = pytest.mark.timeout(2 * HOUR)

STEPS = 30
RECIPE = SMALL | {
    "id": "shared-sums",
    "model": {"folder": "tiny"},
    "environment": {"catalog": "reasoning-gym.chain_sum"},
    "grader": GRADER,
    "trainer": SMALL["trainer"] | {"method": "full", "checkpoint_steps": 2},
    "runtime": {"gpus": 2, "grace_seconds": 30},
    "defaults": {"tasks": 8, "steps": STEPS},
}
PLANNED = {"baseline": 8, "training": STEPS * 2 * 4, "evaluation": 8}


@pytest.fixture(scope="module")
def api(consoles, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("tiny"))
    stack = consoles.make(env={"HELDOUT_INPUT_FOLDERS": f"tiny={folder}"}).start()
    recipe = stack.api.post("recipes/", json=RECIPE).json()["id"]
    qualification = stack.api.post(f"recipes/{recipe}/qualify/").json()
    stack.api.comparison(qualification, HOUR)
    assert stack.api.read(f"recipes/{recipe}/")["available"], stack.api.log(qualification)
    yield stack.api
    consoles.destroy(stack)


@pytest.fixture(scope="module")
def unbroken(api):
    return verified(api, launch(api))


def launch(api):
    return api.launch(recipe=RECIPE["id"])


def verified(api, run):
    assert api.comparison(run, HOUR)["trust"] == "verified", api.log(run)
    assert processes_of(run) == []
    return api.run(run)


def manifest(api, run):
    return api.read(f"runs/{run['id']}/outputs/manifest.json")


def resumed(api, run):
    api.comparison(run, HOUR)
    response = api.post(f"runs/{run['id']}/resume/")
    assert response.status_code == 201, response.text
    return verified(api, response.json())


def in_training(api):
    """A run that has saved a checkpoint, its launcher, and its processes by rank."""
    run = launch(api)
    api.wait_for_log(run, "Saved a checkpoint after step 2", HOUR)
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_job = process.cmdline()[1:] == JOB_COMMAND[1:]
            if is_job and process.environ().get("HELDOUT_RUN_ID") == run["id"]:
                found[process.environ().get("RANK")] = process
    assert found.keys() == {None, "0", "1"}
    return run, found


def test_every_attempt_is_reported_once_and_the_evidence_is_verified(api, unbroken):
    print(f"\n{api.log(unbroken)}")
    assert {phase: tally["attempts"] for phase, tally in unbroken["phases"].items()} == PLANNED
    assert (unbroken["events"]["duplicates"], unbroken["events"]["rejected"]) == (0, 0)
    assert manifest(api, unbroken)["provenance"]["hardware"]["processes"] == 2


def test_a_stopped_run_resumes_to_the_adapter_of_an_unbroken_one(api, unbroken):
    run, processes = in_training(api)
    assert {each.laddr.ip for process in processes.values() for each in process.net_connections()} == {"127.0.0.1"}
    api.stop(run)
    stopped = api.wait(run, timeout=HOUR)
    assert (stopped["status"], stopped["exit_code"]) == ("stopped", 143), api.log(run)
    second = resumed(api, run)
    assert processes_of(run) == []
    assert stopped["phases"]["training"]["attempts"] + second["phases"]["training"]["attempts"] == PLANNED["training"]
    assert manifest(api, second)["adapter"] == manifest(api, unbroken)["adapter"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_process_that_dies_fails_the_run_and_no_checkpoint_is_lost(rank, api, unbroken):
    run, processes = in_training(api)
    processes[str(rank)].kill()
    failed = api.wait(run, lambda now: now["concluded_at"], HOUR)
    reason = f"Process {rank + 1} of 2 was killed by signal 9."
    assert (failed["status"], failed["reason"]) == ("failed", reason), api.log(run)
    assert processes_of(run) == []
    again = manifest(api, resumed(api, run))
    assert again["provenance"]["resumed_after_step"] >= 2
    assert again["adapter"] == manifest(api, unbroken)["adapter"]


def test_a_launcher_that_dies_leaves_no_process(api):
    run, processes = in_training(api)
    processes[None].send_signal(signal.SIGKILL)
    failed = api.wait(run, timeout=HOUR)
    assert (failed["status"], failed["exit_code"]) == ("failed", 137)
    wait_until(lambda: processes_of(run) == [])


def test_a_limit_ends_every_process_after_a_checkpoint(api):
    run = api.launch(recipe=RECIPE["id"], settings={"steps": 5000}, time_limit=100)
    ended = api.wait(run, lambda now: now["concluded_at"], HOUR)
    assert (ended["status"], ended["exit_code"]) == ("stopped", 143), api.log(run)
    assert processes_of(run) == []
    assert any(output["path"].endswith("__1_0.distcp") for output in api.rows(f"runs/{run['id']}/outputs/"))


def test_an_outside_torchrun_on_each_of_two_machines(tmp_path):
    save_tiny_model(tmp_path / "inputs/model")
    recipe = tiny_recipe(prompts_per_step=2, checkpoint_steps=2).model_copy(update={"model": Model(id="m", folder="m")})
    (tmp_path / "spec").write_text(request_for(recipe, steps=3).model_dump_json())
    (tmp_path / "outputs").mkdir()
    files = {f"HELDOUT_{name.upper()}": str(tmp_path / name) for name in ("spec", "events", "failure", "inputs")}
    variables = os.environ | JOB_ENVIRONMENT | files | {"HELDOUT_RUN_ID": "run", "GLOO_SOCKET_IFNAME": "lo"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, "--no-python"]
    commands = ([*torchrun, f"--node-rank={node}", sys.executable, *JOB_COMMAND[1:]] for node in (0, 1))
    nodes = [subprocess.Popen(command, env=variables, cwd=tmp_path / "outputs") for command in commands]
    assert [node.wait(HOUR) for node in nodes] == [0, 0]
    done = Finished(tmp_path, 0)
    done.assert_manifest_matches_events()
    assert (done.manifest.provenance["hardware"]["processes"], len(done.attempts("training"))) == (2, 24)
