"""Planning, pricing and claiming a recipe that uses several GPUs."""

import tomllib
from decimal import Decimal

import pytest

from runs.actions.workers import claim_run
from runs.models import Run, Worker
from runs.queries.workers import waiting_for
from tests.building.own import saved
from tests.building.test_pages import build
from tests.plans.forms import text_of
from tests.support.runs import finish, make_worker, mark_qualified, queued_run

FOLDER = {"model": {"folder": "tiny"}}


def gpu_worker(count, slots=None):
    gpus = [{"id": f"GPU-{index}", "name": "H100", "memory_mb": 80_000} for index in range(count)]
    return make_worker(folders=["tiny"], gpus=gpus, slots=slots or count, labels={"device": "cuda", "training": "gpu"})


def preview(client, **body):
    return client.post("/api/v1/runs/preview/", {"recipe": "sums", "spending_limit": "1.00"} | body).json()


def test_the_number_is_saved_and_exported_and_one_gpu_changes_no_recipe(client):
    plain = saved(client, **FOLDER)
    assert saved(client, 200, runtime={"gpus": 1}, **FOLDER)["id"] == plain["id"]
    assert "runtime.gpus" in str(saved(client, 400, runtime={"gpus": 17}, **FOLDER))
    recipe = saved(client, runtime={"gpus": 4, "device": "cuda"}, **FOLDER)["id"]
    exported = client.get(f"/api/v1/recipes/{recipe}/export/").getvalue().decode()
    assert tomllib.loads(exported)["runtime"]["gpus"] == 4


def test_a_recipe_says_when_no_worker_has_enough_gpus(client):
    recipe = saved(client, runtime={"gpus": 4, "device": "cuda"}, **FOLDER)["id"]
    reason = client.get(f"/api/v1/recipes/{recipe}/").json()["unavailable_reason"]
    assert reason == "It needs a worker with 4 CUDA GPUs, and none is online."
    gpu_worker(2), gpu_worker(3)
    refused = client.post(f"/api/v1/recipes/{recipe}/qualify/")
    assert refused.status_code == 409
    assert "4 CUDA GPUs, and no online worker that could run it has more than 3." in refused.json()["detail"]


def test_on_a_cpu_it_takes_no_gpu_and_the_preview_says_so(client, member):
    gpu_worker(1)
    qualification = mark_qualified(member, saved(client, runtime={"gpus": 2}, **FOLDER)["id"])
    assert qualification.managed.run.specification.gpus == 0
    assert "runs as 2 processes that share a worker's CPU" in str(preview(client))


@pytest.mark.parametrize(("slots", "price"), [(4, "10.80"), (2, "7.20"), (1, "3.60"), (8, "10.80")])
def test_a_run_takes_its_gpus_and_pays_for_the_slots_that_they_make_up(slots, price, client, member):
    worker = gpu_worker(4, slots)
    recipe = saved(client, runtime={"gpus": 3}, **FOLDER)["id"]
    qualifying = mark_qualified(member, recipe).managed.run
    assert (qualifying.specification.gpus, qualifying.spending_limit) == (3, Decimal(price))
    assert Decimal(preview(client)["estimate"]["price_per_hour"]) == Decimal(price)
    client.post("/api/v1/runs/", {"recipe": recipe, "spending_limit": "1.00"})
    run = claim_run(worker)
    assert (run.gpu_ids, run.price_per_hour) == (["GPU-0", "GPU-1", "GPU-2"], Decimal(price))


def test_a_run_waits_for_all_its_gpus_and_its_limit_must_pay_for_them(client, member):
    Worker.objects.all().delete()
    worker = gpu_worker(3)
    recipe = saved(client, runtime={"gpus": 2}, **FOLDER)["id"]
    mark_qualified(member, recipe)
    assert "At $7.20 an hour this limit buys 20.0 seconds" in str(preview(client, spending_limit="0.04"))
    queued_run(member, gpus=2)
    command = claim_run(worker)
    assert command.price_per_hour == 2 * worker.price_per_hour
    run = client.post("/api/v1/runs/", {"recipe": recipe, "spending_limit": "1.00"}).json()
    assert claim_run(worker) is None
    assert waiting_for(Run.objects.get(pk=run["id"])) == "Waiting for 2 free GPUs on one worker."
    finish(command)
    assert len(claim_run(worker).gpu_ids) == 2


def test_the_builders_page_sets_and_keeps_the_number(client, web, member):
    saved(client, **FOLDER)
    pages = web(member)
    assert build(pages, "from=sums", runtime__gpus="0").context["form"].errors.keys() == {"runtime__gpus"}
    assert build(pages, "from=sums", runtime__gpus="2").url == build(pages, "from=sums").url == "/recipes/sums@2/"
    assert "on 2 CUDA GPUs" in text_of(pages.get("/recipes/sums@2/"))
    assert "A CPU or 2 CUDA GPUs" in text_of(pages.get("/recipes/"))


def test_smaller_runs_do_not_overtake_one_that_waits_for_gpus(member):
    Worker.objects.all().delete()
    worker = gpu_worker(4)
    first, impossible, large, small, plain = (queued_run(member, gpus=gpus) for gpus in (1, 8, 4, 1, 0))
    assert [claim_run(worker) for _ in range(3)] == [first, plain, None]
    assert "kept for an earlier run" in waiting_for(small)
    finish(first)
    claimed = claim_run(worker)
    assert (claimed, claimed.price_per_hour) == (large, 4 * worker.price_per_hour)
    finish(large)
    assert claim_run(worker) == small
    assert waiting_for(impossible) == "Waiting for a worker with 8 GPUs."
