"""Clusters on the Workers page and in the launch forms."""

from datetime import timedelta

import pytest
from django.utils import timezone

from runs.actions.clusters import note_answer, observe, take_runs, update_job
from runs.models import Run, Worker
from runs.runtimes.clusters.definition import KubernetesCluster
from runs.runtimes.clusters.scheduler import Allocation, State
from tests.plans.forms import api_body_of, fields_of, submit, text_of
from tests.support.runs import QUICKSTART, make_worker, mark_qualified, queued_run

DEFINITION = KubernetesCluster(
    scheduler="kubernetes",
    kubeconfig="/run/heldout/kubeconfig",
    console_url="http://127.0.0.1:1",
    namespace="training",
    image="heldout",
    volume_claim="runs",
    folder="/heldout",
    gpu_type="H100",
    gpus_per_node=8,
    max_nodes=4,
    price_per_gpu_hour="2.50",
)
UNPLACED = "0/2 nodes are available: <b>2</b> Insufficient nvidia.com/gpu."


@pytest.fixture
def cluster(db):
    return make_worker(
        name="h100",
        cluster=DEFINITION.model_dump(mode="json"),
        price_per_hour=DEFINITION.price_per_gpu_hour,
        slots=3,
        gpus=[{"id": str(index), "name": "H100", "memory_mb": 81920} for index in range(8)],
        runtimes=["process"],
        labels={"device": "cuda", "training": "on-h100"},
    )


@pytest.fixture
def busy(cluster, owner, outsider):
    """Two runs hold 17 GPUs, one waits with the scheduler for 32, and one is not submitted yet."""
    sizes = [(owner, 8, 2), (outsider, 1, 1), (owner, 8, 4), (owner, 1, 1)]
    runs = [
        queued_run(
            who, name=f"run {number} of {who.team.name}", cluster="h100", gpus=gpus, nodes=nodes, spending_limit="50"
        )
        for number, (who, gpus, nodes) in enumerate(sizes)
    ]
    take_runs(cluster)
    started = timezone.now() - timedelta(seconds=60)
    states = [(State.RUNNING, "", started)] * 2 + [(State.WAITING, UNPLACED)]
    for run, state in zip(runs, states, strict=False):
        update_job(job := Run.objects.get(pk=run.pk).cluster_job, job_id=job.name)
        observe(job, Allocation(job.name, job.name, *state))
    return runs


def test_a_clusters_use_counts_every_team_and_names_only_ones_own_runs(api, web, owner, busy):
    [row] = api(owner).get("/api/v1/clusters/").json()["results"]
    running = {"running_runs": 2, "running_gpus": 17, "cost_per_hour": "42.50"}
    assert row.items() >= (running | {"waiting_runs": 1, "waiting_gpus": 32, "unsubmitted_runs": 1}).items()
    assert api(owner).get("/api/v1/workers/").json()["results"] == []
    page = text_of(web(owner).get("/workers/"))
    assert "2 runs on 17 GPUs $42.50 an hour" in page and "1 run for 32 GPUs" in page
    assert "run 0 of lab" in page and "of elsewhere" not in page
    assert UNPLACED in page and UNPLACED in text_of(web(owner).get(f"/runs/{busy[2].id}/"))


def test_an_idle_cluster_whose_scheduler_is_silent_says_why(api, web, owner, cluster):
    note_answer(cluster, "The API server did not answer.")
    Worker.objects.update(heartbeat_at=None)
    [row] = api(owner).get("/api/v1/clusters/").json()["results"]
    assert (row["online"], row["running_gpus"], row["cost_per_hour"], row["waiting_since"]) == (False, 0, "0.00", None)
    assert "The API server did not answer." in web(owner).get("/workers/").text


def test_a_members_command_goes_where_the_form_says(web, member, cluster):
    make_worker()
    browser, typed = web(member), {"command": "true", "spending_limit": "40", "gpus": "4", "nodes": "2"}
    preview = browser.post("/new/preview/", typed | {"cluster": "h100"})
    assert "lasts 2h" in text_of(preview) and "$20.00 an hour on h100" in text_of(preview)
    assert submit(browser, "/new/", **typed, cluster="h100").status_code == 302
    placed = Run.objects.get()
    assert (placed.spec["cluster"], placed.spec["nodes"], placed.spec["runtime"]) == ("h100", 2, "process")
    assert fields_of(browser.get(f"/new/?clone={placed.id}")).items() >= {"cluster": "h100", "nodes": "2"}.items()

    # The hidden field does not count.
    assert submit(browser, "/new/", **typed | {"nodes": "many"}).status_code == 302
    local = Run.objects.exclude(pk=placed.pk).get().specification
    assert (local.cluster, local.nodes, local.runtime) == (None, 1, "bubblewrap")

    refused = submit(browser, "/new/", **typed | {"nodes": "5"}, cluster="h100")
    assert refused.status_code == 400 and "at most 4 nodes" in refused.text


def test_a_recipe_that_only_a_cluster_can_run_qualifies_and_sweeps_there(web, owner, cluster):
    browser, page = web(owner), f"/recipes/{QUICKSTART}/"
    assert "Qualify on h100" in text_of(browser.get(page))
    assert browser.post(f"{page}qualify/", {"cluster": "h100"}).status_code == 302
    swept = submit(browser, page, temperature="0.5, 1", nodes="2", spending_limit="500")
    assert "/sweeps/" in swept["Location"]
    assert {run.spec["cluster"] for run in Run.objects.all()} == {"h100"}
    assert Run.objects.filter(spec__nodes=2).count() == 2


def test_a_recipe_that_a_worker_runs_can_be_qualified_on_a_cluster_too(web, owner, cluster):
    make_worker()
    mark_qualified(owner)
    page = web(owner).get(f"/recipes/{QUICKSTART}/")
    assert "Qualify on h100" in text_of(page) and "cluster" not in api_body_of(page)


def test_a_console_without_clusters_does_not_ask_for_one(web, owner):
    assert not {"cluster", "nodes"} & fields_of(web(owner).get("/new/")).keys()
