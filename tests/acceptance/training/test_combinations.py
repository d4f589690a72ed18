"""Features that meet only in a whole job: two processes, rollouts that run ahead, validation and harnesses."""

import os
import subprocess
import sys

import pytest

from recipes.compile import JOB_ENVIRONMENT
from recipes.definition import Recipe
from tests.building.own import save_tiny_model
from tests.harnesses.conftest import harnesses, installed_folder, own_definition, own_harness  # noqa: F401
from tests.harnesses.test_job import REWRITES, recipe_in, uploaded_set
from tests.training.jobs import Finished, request_for
from tests.training.tiny import tiny_recipe
from training.launch import RENDEZVOUS

pytestmark = pytest.mark.timeout(1800)

# A process of the job. It refuses what it records, so nothing leaves the machine.
LOOPBACK_ONLY = """
import runpy, sys, traceback

def refuse(event, arguments):
    is_remote = event == "socket.connect" and isinstance(arguments[1], tuple)
    host = arguments[1][0] if is_remote else arguments[0] if event == "socket.getaddrinfo" else None
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        with open(sys.argv[1], "a") as record:
            print(host, *traceback.format_stack(), file=record)
        raise OSError("Only loopback may be reached.")

sys.addaudithook(refuse)
runpy.run_module("training.job", run_name="__main__")
"""


def in_two_processes(folder, recipe, trainer, **settings):
    """On a model from a folder, for which a job needs no other machine."""
    (inputs := folder / "inputs").mkdir(exist_ok=True)
    save_tiny_model(inputs / "model")
    fields = recipe.model_dump()
    fields |= {"model": {"id": "tiny", "folder": "tiny"}, "trainer": fields["trainer"] | trainer}
    fields["runtime"]["gpus"] = 2
    (folder / "spec").write_text(request_for(Recipe.model_validate(fields), **settings).model_dump_json())
    (record := folder / "connections").touch()
    # A proxy on loopback would hide where a request is going.
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    variables |= {f"HELDOUT_{name.upper()}": str(folder / name) for name in ("spec", "events", "failure", "inputs")}
    variables |= {"HELDOUT_RUN_ID": "run", "CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(folder / "hub")}
    variables |= {"WORLD_SIZE": "2", RENDEZVOUS: f"file://{folder}/group", "GLOO_SOCKET_IFNAME": "lo"}
    (outputs := folder / "outputs").mkdir()
    command, variables = [sys.executable, "-I", "-c", LOOPBACK_ONLY, record], variables | JOB_ENVIRONMENT
    with subprocess.Popen(command, cwd=outputs, env=variables | {"RANK": "1"}) as other:
        job = Finished(folder, subprocess.call(command, cwd=outputs, env=variables | {"RANK": "0"}))
        other.kill()
    assert (record.read_text(), job.status) == ("", 0), record.read_text()
    job.assert_manifest_matches_events()
    assert job.manifest.provenance["hardware"]["processes"] == 2
    return job


def test_full_fine_tuning_runs_ahead_validates_and_reaches_no_other_machine(tmp_path):
    trainer = {"method": "full", "max_staleness": 2, "checkpoint_steps": 2, "prompts_per_step": 2}
    job = in_two_processes(tmp_path, tiny_recipe(), trainer, steps=5, validation={"every": 2, "tasks": 3})
    assert {event.step for event in job.attempts("validation")} >= {2, 4, 5}
    assert job.manifest.adapter.sha256 == job.manifest.selection.weights[max(job.manifest.selection.weights)]


def test_harnesses_run_ahead(own_harness, tmp_path):  # noqa: F811
    name = own_harness(REWRITES, "one")
    recipe = recipe_in([name], [name], environment=uploaded_set(tmp_path / "inputs"))
    job = in_two_processes(tmp_path, recipe, {"max_staleness": 1}, tasks=1, steps=2)
    assert [(event.outcome, event.usage.turns) for event in job.attempts("training")] == [("failed", 2)] * 12
    assert all(event.values["grad_norm"] > 0 for event in job.events("metric", "training"))
