"""A recipe of two GPUs, as two CPU processes: the real model through a worker. `-s` shows figures."""

import os
import signal

import psutil
import pytest

from tests.support.jobs import processes_of
from tests.support.waiting import wait_until

HOUR = 3600
pytestmark = pytest.mark.timeout(2 * HOUR)

RECIPE = {
    "id": "shared-sums",
    "environment": {"catalog": "reasoning-gym.chain_sum"},
    "trainer": {"prompts_per_step": 2},
    "runtime": {"gpus": 2, "grace_seconds": 300},
    "defaults": {"tasks": 8, "steps": 4},
    "qualification": {"tasks": 4, "steps": 1},
}
PLANNED = {"baseline": 8, "training": 4 * 2 * 8, "evaluation": 8}


@pytest.fixture(scope="module")
def api(consoles):
    stack = consoles.make().start()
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


def in_training(api, module):
    """A run that has taken its first step, and its process of that module."""
    run = launch(api)
    api.wait_for_log(run, "Step 1 of 4", HOUR)
    [process] = [each for each in psutil.process_iter() if _is(each, module, run)]
    return run, process


def _is(process, module, run):
    try:
        # What holds the job's namespace has the command among its own arguments.
        is_python = process.name().startswith("python")
        return is_python and module in process.cmdline() and process.environ().get("HELDOUT_RUN_ID") == run["id"]
    except psutil.Error:
        return False


def test_every_attempt_is_reported_once_and_the_evidence_is_verified(api, unbroken):
    print(f"\n{api.log(unbroken)}")
    assert {phase: tally["attempts"] for phase, tally in unbroken["phases"].items()} == PLANNED
    assert (unbroken["events"]["duplicates"], unbroken["events"]["rejected"]) == (0, 0)
    assert manifest(api, unbroken)["provenance"]["hardware"]["processes"] == 2


def test_a_stopped_run_resumes_to_the_adapter_of_an_unbroken_one(api, unbroken):
    run, _ = in_training(api, "training.job")
    api.stop(run)
    stopped = api.wait(run, timeout=HOUR)
    assert (stopped["status"], stopped["exit_code"]) == ("stopped", 143), api.log(run)
    second = resumed(api, run)
    assert processes_of(run) == []
    assert stopped["phases"]["training"]["attempts"] + second["phases"]["training"]["attempts"] == PLANNED["training"]
    assert manifest(api, second)["adapter"] == manifest(api, unbroken)["adapter"]


def test_a_follower_that_dies_fails_the_run_and_no_whole_step_is_lost(api, unbroken):
    run, follower = in_training(api, "training.ranks")
    follower.kill()
    failed = api.wait(run, lambda now: now["concluded_at"], HOUR)
    assert (failed["status"], failed["reason"]) == ("failed", "Process 2 of 2 was killed by signal 9."), api.log(run)
    assert processes_of(run) == []
    again = manifest(api, resumed(api, run))
    assert again["provenance"]["resumed_after_step"] >= 1
    assert again["adapter"] == manifest(api, unbroken)["adapter"]


def test_a_leader_that_dies_leaves_no_follower(api):
    run, leader = in_training(api, "training.job")
    os.kill(leader.pid, signal.SIGKILL)
    failed = api.wait(run, timeout=HOUR)
    assert (failed["status"], failed["exit_code"]) == ("failed", 137)
    wait_until(lambda: processes_of(run) == [])
