"""Resume while a run's files wait on its worker, and after an upgrade."""

from importlib import import_module

import pytest
from django.apps import apps

from recipes.actions.conclude import conclude_pending
from recipes.compile import JOB_COMMAND
from runs.actions.unstored import UnstoredFile, record_unstored
from runs.actions.workers import claim_run
from runs.models import Run, UnstoredFiles, Worker
from runs.protocol.vocabulary import Status
from tests.support.runs import QUICKSTART, finish, make_worker, mark_qualified, start

RUNS = "/api/v1/runs/"
LAUNCH = {"recipe": QUICKSTART, "spending_limit": "1.00"}
RELEASED_COMMAND = [*JOB_COMMAND[:-1], "recipes.training.job"]


@pytest.fixture
def client(api, owner):
    make_worker()
    return api(owner)


def launched(client, body):
    response = client.post(RUNS, body)
    assert response.status_code == 201, response.content
    return Run.objects.get(pk=response.json()["id"])


def failed_leaving(client, path):
    run = launched(client, {"command": "false", "outputs": ["progress.txt"], "spending_limit": "1"})
    finish(start(run), Status.FAILED, "It crashed.")
    record_unstored(run.id, [UnstoredFile(path, 1, "no pattern matches it")])
    return run


@pytest.mark.parametrize("path", ["last.pt", "out/checkpoint-200/shard", "_home/state.json", "progress.txt"])
def test_resume_is_refused_while_the_only_saved_work_is_on_the_worker(client, path):
    run = failed_leaving(client, path)
    refused = client.post(f"{RUNS}{run.id}/resume/", {})
    assert refused.status_code == 409 and path in refused.text and "heldout store" in refused.text
    client.post(f"{RUNS}{run.id}/unstored/", {})
    assert "has yet to store" in client.post(f"{RUNS}{run.id}/resume/", {}).text
    assert Run.objects.count() == 1
    UnstoredFiles.objects.update(requested=[], kept_until=run.created_at)
    assert client.post(f"{RUNS}{run.id}/resume/", {}).status_code == 201


@pytest.mark.parametrize("path", ["notes.txt", "model.log", "plots/loss.png"])
def test_other_files_on_the_worker_do_not_hold_up_a_resume(client, path):
    assert client.post(f"{RUNS}{failed_leaving(client, path).id}/resume/", {}).status_code == 201


def upgrade():
    for run in Run.objects.filter(kind="managed"):
        Run.objects.filter(pk=run.pk).update(spec=run.spec | {"command": RELEASED_COMMAND})
    Worker.objects.update(labels={"device": "cpu", "training": "upgraded"})
    assert claim_run(Worker.objects.get()) is None
    import_module("recipes.migrations.0008_end_runs_queued_for_old_runtimes").end_queued_runs(apps, None)
    conclude_pending()


@pytest.mark.parametrize("action", ["resume", "reproduce"])
@pytest.mark.parametrize("held", [False, True])
def test_an_upgrade_ends_a_queued_run_and_it_starts_again_with_todays_command(client, owner, action, held):
    mark_qualified(owner)
    if held:
        Worker.objects.update(labels={"device": "cpu", "training": "not qualified"})
    run = launched(client, LAUNCH)
    assert bool(run.waits_for) == held
    upgrade()
    ended = client.get(f"{RUNS}{run.id}/").json()
    assert (ended["status"], ended["cost"]) == ("failed", "0.00") and "upgraded" in ended["reason"]
    assert client.get("/api/v1/spending/").json()["reserved"] == "0.00"
    assert client.post(f"{RUNS}{run.id}/{action}/", {"spending_limit": "1"}).status_code == 201
    queued = [each.specification for each in Run.objects.filter(status=Status.QUEUED)]
    assert [(spec.command, spec.requires["training"]) for spec in queued] == [(JOB_COMMAND, "upgraded")] * 2


def test_an_upgrade_settles_a_queued_sweep_and_leaves_a_command_in_the_queue(client, owner):
    mark_qualified(owner)
    sweep = launched(client, LAUNCH | {"settings": {"overrides": {"lora_rank": [4, 8]}}}).managed.sweep
    command = launched(client, {"command": "true", "spending_limit": "1"})
    Run.objects.filter(pk=command.pk).update(held_for="So that no worker claims it.")
    upgrade()
    sweep.refresh_from_db()
    assert "upgraded" in sweep.decision
    assert list(Run.objects.filter(status=Status.QUEUED)) == [command]


def test_a_resumed_merge_is_tied_to_a_runtime_that_a_worker_has(client):
    run = launched(client, {"command": "true", "spending_limit": "1"})
    Run.objects.update(spec=run.spec | {"requires": {"training": "released"}})
    upgrade()
    resumed = Run.objects.get(pk=client.post(f"{RUNS}{run.id}/resume/", {}).json()["id"])
    assert resumed.specification.requires == {"training": "upgraded"}
