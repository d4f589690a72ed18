"""How a job of several GPUs divides them and starts its processes."""

import os

import psutil
import pytest

from recipes.definition import RecipeRuntime
from recipes.runtime import NO_HUB_KERNELS, SAMPLING_GPUS
from tests.building.own import SMALL, save_tiny_model, saved, task_set_of
from tests.building.test_jobs import GRADER, work
from tests.support.runs import make_worker, mark_qualified
from tests.training.jobs import Finished
from training import launch
from training.launch import processes_to_start, take_place
from training.workspace import JobFailure


@pytest.fixture(autouse=True)
def own_variables():
    before = os.environ.copy()
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.mark.parametrize(
    ("gpus", "sampling", "has_vllm", "training", "spare"),
    [
        (1, None, True, 1, ""),
        (2, None, True, 1, "b"),
        (2, None, False, 2, ""),
        (6, None, True, 4, "e,f"),
        (4, 1, True, 3, "d"),
    ],
)
def test_gpus_are_divided_between_training_and_sampling(gpus, sampling, has_vllm, training, spare, monkeypatch):
    monkeypatch.setattr(launch, "samples_with_vllm", lambda: has_vllm)
    monkeypatch.setattr(launch, "die_with_parent", lambda: None)
    os.environ.update(CUDA_VISIBLE_DEVICES=",".join("abcdef"[:gpus]), HELDOUT_THREADS="12")
    runtime = RecipeRuntime(device="cuda", description="", gpus=gpus, sampling_gpus=sampling)
    assert processes_to_start(runtime) == training
    if training > 1:
        last, count = str(training - 1), str(training)
        os.environ.update(RANK=last, LOCAL_RANK=last, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_PORT="1")
        assert processes_to_start(runtime) == 1
    assert str(take_place()) == f"Process {training} of {training}"
    seen = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", SAMPLING_GPUS, "HELDOUT_THREADS", "MASTER_PORT")]
    assert seen == ["abcdef"[training - 1], spare, str(12 // training), None]
    assert NO_HUB_KERNELS.items() <= os.environ.items()


def test_too_few_gpus_fail_the_job():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"
    with pytest.raises(JobFailure, match="uses 4 GPUs, and the run was given 3"):
        processes_to_start(RecipeRuntime(device="cuda", description="", gpus=4))


def test_a_job_of_two_processes_reports_each_attempt_once_and_is_verified(api, member, tmp_path):
    make_worker(folders=["tiny"])
    task_set_of(member)
    client, others = api(member), set(psutil.Process().children())
    recipe = saved(client, model={"folder": "tiny"}, grader=GRADER, runtime={"gpus": 2}, **SMALL)["id"]
    mark_qualified(member, recipe)
    assert client.post("/api/v1/runs/", {"recipe": recipe, "spending_limit": "1.00"}).status_code == 201
    [run] = work(tmp_path, save_tiny_model(tmp_path / "tiny"))
    shown = client.get(f"/api/v1/runs/{run.id}/").json()
    assert [shown["phases"][phase]["attempts"] for phase in ("baseline", "training", "evaluation")] == [6, 16, 6]
    assert (shown["events"]["duplicates"], shown["events"]["rejected"]) == (0, 0)
    assert client.get(f"/api/v1/runs/{run.id}/comparison/").json()["trust"] == "verified"
    done = Finished(tmp_path / str(run.id), 0)
    assert done.manifest.provenance["hardware"]["processes"] == 2
    assert set(psutil.Process().children()) <= others
