"""Deleting runs, recipes, task sets, graders and uploads."""

import io
import json
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from django.apps import apps
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import connection
from django.test import Client
from django.utils import timezone

from recipes.actions.launch import resume
from recipes.actions.team_recipes import save_recipe
from runs.actions import deletion, indexing
from runs.actions.deletion import finish_deletions
from runs.actions.ingest import ingest
from runs.actions.launch import annotate
from runs.actions.outputs import store_output
from runs.actions.status import request_stop
from runs.actions.storage import append_log, store_upload
from runs.actions.workers import charge
from runs.models import Attempt, Look, MetricPoint, PartTally, PendingDeletion, Run, SearchBlock, Trace, TrainingRecord
from runs.queries.search import BLOCK
from teams.refusals import Conflict
from tests.building.own import task_set_of
from tests.evidence.builders import ScriptedJob, comparison, exported, managed_run, paired, reported_run
from tests.results.working import launched, team_recipe
from tests.support.browser import assert_accessible, screenshot
from tests.support.runs import QUICKSTART, completion, external_run, finish, make_worker, queued_run, start
from tests.sweeps.test_sweeps import Sweep
from workers.unstored import poll

MARK = "CONFIDENTIAL"


@pytest.fixture
def client(api, member):
    make_worker(slots=8)
    return api(member)


@pytest.fixture
def delete(client, django_capture_on_commit_callbacks):
    def send(path, status=204):
        with django_capture_on_commit_callbacks(execute=True):
            response = client.delete(f"/api/v1/{path}")
        assert response.status_code == status, response.content
        return response

    return send


def marked_run(member, status="succeeded", **body):
    """With the mark in everything that a run holds but its name."""
    run = start(queued_run(member, command=["echo", MARK], name="Marked", notes=MARK, config={"a": MARK}, **body))
    events = [event | {"input": f"{MARK} {event['task_id']}", "message": MARK} for event in paired(10, 6, 0, 48)]
    events += [completion("training", MARK, step=1, reward=1), {"kind": "metric", "values": {MARK: 1}}, {"kind": MARK}]
    ingest(run.id, events)
    append_log(run.id, MARK.encode())
    store_output(run.id, f"{MARK}.safetensors", io.BytesIO(MARK.encode()))
    # As a crash between storing a file and saving its row leaves one.
    default_storage.save(f"runs/{run.id}/outputs/stray", ContentFile(MARK.encode()))
    run.started_at = timezone.now() - timedelta(minutes=5)
    charge(run, 100)
    return finish(run, status, cost=run.cost)


def marked_tables():
    def is_marked(table):
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT row::text FROM {table} AS row")
            return any(MARK in text or MARK.encode().hex() in text for (text,) in cursor.fetchall())

    return [model._meta.db_table for model in apps.get_models() if is_marked(model._meta.db_table)]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_deleted_run_leaves_its_charges_its_audit_entry_and_its_look(
    client, member, web, delete, temporary_storage, verify
):
    run = marked_run(member)
    link, bundle = urlsplit(client.post(f"/api/v1/runs/{run.id}/share/").json()["url"]).path, exported(client, run)
    money = [client.get(f"/api/v1/spending/{path}").json() for path in ("", "charges/")]
    assert money[0]["spent"] == "0.10" and len(marked_tables()) > 5
    delete(f"runs/{run.id}/")
    assert (marked_tables(), list((temporary_storage / "runs").iterdir())) == ([], [])
    assert [client.get(f"/api/v1/spending/{path}").json() for path in ("", "charges/")] == money
    for path in ("", "attempts/", "logs/", "outputs/", "comparison/", "evidence/", "dependents/"):
        assert client.get(f"/api/v1/runs/{run.id}/{path}").status_code == 404
    assert client.post(f"/api/v1/runs/{run.id}/events/", b"", content_type="application/x-ndjson").status_code == 404
    browser = web(member)
    assert [each.status_code for each in (browser.get(f"/runs/{run.id}/"), Client().get(link))] == [404, 404]
    assert client.get("/api/v1/runs/?archived=any").json()["results"] == []
    assert "Deleted run" in browser.get("/spending/").text and "Marked" not in browser.get("/runs/").text
    entry = member.team.audit_entries.get(action="run.delete")
    assert (entry.actor, entry.target) == ("member", str(run.id))
    later = reported_run(member, paired(10, 6, 0, 48))
    found = comparison(client, later)
    assert (found["verdict"], found["look"], found["earlier"]["latest"][0]["deleted"]) == ("inconclusive", 2, True)
    assert "Deleted run" in browser.get(f"/runs/{later.id}/comparison/").text
    assert verify(bundle).status == 0
    delete(f"runs/{run.id}/", 404)


def test_no_row_outlives_its_run_though_postgres_checks_no_key(member, delete):
    run, tables = external_run(member), (Attempt, Trace, MetricPoint, PartTally, SearchBlock)
    events = [completion("training", n, step=1, output="a", reward_parts={"a": 1}) for n in range(BLOCK)]
    events.append({"kind": "metric", "values": {"loss": 1}})
    ingest(run.id, events)
    indexing.index_transcripts()
    assert all(table.objects.exists() for table in tables)
    stale = finish(run)
    delete(f"runs/{run.id}/")
    # A batch and the indexer that each found the run just before it went.
    with pytest.raises(Conflict):
        ingest(run.id, events)
    indexing._index_block(stale, 0)
    assert not any(table.objects.exists() for table in tables)


@pytest.mark.parametrize("renamed", [None, "Renamed"])
def test_the_command_line_that_named_a_run_leaves_the_audit_log(client, member, viewer, web, delete, renamed):
    run, other = (queued_run(member, command=["train", "--password", word], name=None) for word in (MARK, "other"))
    request_stop(member, run)
    annotate(member, run, name=renamed)
    assert MARK in web(viewer).get("/team/audit/").text
    delete(f"runs/{run.id}/")
    page = web(viewer).get("/team/audit/").text
    assert (marked_tables(), page.count(f"<strong>{run.id}</strong>"), other.name in page) == ([], 3, True)
    assert "spending_limit" in member.team.audit_entries.get(action="run.launch", target=run.id).detail


def test_a_run_that_has_not_ended_is_kept(member, delete):
    for run in (queued_run(member), external_run(member)):
        assert "Stop it first" in delete(f"runs/{run.id}/?force=true", 409).json()["detail"]


def test_a_large_run_goes_at_once_and_its_rest_outlasts_a_crash_at_any_step(
    client, member, delete, temporary_storage, monkeypatch
):
    run = marked_run(member)
    # As one that an earlier version sealed, or that was deleted before it could be sealed.
    for model in (Look, TrainingRecord):
        model.objects.all().delete()
    monkeypatch.setattr(deletion, "REQUEST_ATTEMPTS", 10)
    monkeypatch.setattr(deletion, "BATCH_ROWS", 50)
    delete(f"runs/{run.id}/")
    assert client.get(f"/api/v1/runs/{run.id}/").status_code == 404 and Attempt.objects.exists()
    steps = deletion._steps

    def crashing(run_id):
        for number, done in enumerate(steps(run_id)):
            if number == 2:
                raise OSError("The process died.")
            yield done

    monkeypatch.setattr(deletion, "_steps", crashing)
    rounds = 0
    while PendingDeletion.objects.exists():
        finish_deletions()
        assert (rounds := rounds + 1) < 30
    assert rounds > 3 and (marked_tables(), files_in(temporary_storage)) == ([], [])
    assert comparison(client, reported_run(member, paired(fixed=9)))["look"] == 2


def test_a_file_that_the_storage_could_not_remove_is_removed_later(member, delete, temporary_storage, monkeypatch):
    upload = store_upload(member, "data.csv", io.BytesIO(b"rows"))
    with monkeypatch.context() as patch:
        patch.setattr(default_storage, "delete", lambda key: 1 / 0)
        delete(f"uploads/{upload.id}/")
    assert files_in(temporary_storage) and not member.team.uploads.exists()
    finish_deletions()
    assert not files_in(temporary_storage) and not PendingDeletion.objects.exists()


def test_runs_that_depend_on_one_are_named_first_and_keep_their_evidence(client, member, web, delete, verify):
    first = marked_run(member, "stopped")
    second = start(resume(member, first, {}))
    assert "has not ended" in delete(f"runs/{first.id}/?force=true", 409).json()["detail"]
    ingest(second.id, paired(fixed=20))
    before = comparison(client, finish(second))
    [dependent] = client.get(f"/api/v1/runs/{first.id}/dependents/").json()["dependents"]
    assert (dependent["id"], dependent["blocks"]) == (str(second.id), False)
    assert delete(f"runs/{first.id}/", 409).json()["field"] == "force"
    delete(f"runs/{first.id}/?force=true")
    assert client.post(f"/api/v1/runs/{second.id}/evidence/check/").json() == before
    assert verify(exported(client, second)).status == 0
    assert str(first.id) not in web(member).get(f"/runs/{second.id}/").text
    assert resume(member, Run.objects.get(pk=second.pk), {}).specification.resume == []


def test_a_recipe_keeps_the_run_whose_adapter_it_starts_from(client, member, delete):
    run = managed_run(member)
    save_recipe(
        member, {"id": "next", "model": {"run": str(run.id)}, "environment": {"catalog": "reasoning-gym.chain_sum"}}
    )
    assert "The recipe next uses" in delete(f"runs/{run.id}/?force=true", 409).json()["detail"]
    delete("recipes/next/")
    delete(f"runs/{run.id}/")


def test_a_recipe_then_its_task_set_and_upload_go_while_its_runs_stay(client, member, web, delete, temporary_storage):
    recipe = team_recipe(member)
    run = ScriptedJob(launched(client, recipe=recipe.id)).deliver()
    task_set, upload = member.team.task_sets.get(), member.team.uploads.get()
    assert "Delete the recipe first" in delete(f"task-sets/{task_set.id}/?force=true", 409).json()["detail"]
    delete("recipes/warm/")
    assert member.team.recipes.get().archived
    delete("recipes/warm/?force=true")
    assert upload.path in json.dumps(client.get(f"/api/v1/task-sets/{task_set.id}/dependents/").json()["notes"])
    delete(f"task-sets/{task_set.id}/", 409)
    delete(f"task-sets/{task_set.id}/?force=true")
    delete(f"uploads/{upload.id}/")
    assert not files_in(temporary_storage / "teams") and comparison(client, run)["trust"] == "verified"
    for page in ("", "details/", "comparison/", "model/", "resume/"):
        assert web(member).get(f"/runs/{run.id}/{page}").status_code == 200
    assert web(member).get(f"/runs/new/?clone={run.id}", follow=True).status_code < 500
    actions = set(member.team.audit_entries.values_list("action", flat=True))
    assert {"recipe.delete", "task_set.delete", "upload.delete"} <= actions
    assert "comes with Heldout" in delete(f"recipes/{QUICKSTART}/?force=true", 409).json()["detail"]


def test_a_sweeps_run_goes_only_once_it_has_ended_and_takes_its_table_along(client, member, web, delete):
    managed_run(member)
    sweep = Sweep(client)
    sweep.score_baseline()
    arm = sweep.score(0, 5)
    assert "The sweep" in delete(f"runs/{arm.id}/?force=true", 409).json()["detail"]
    client.post(f"/api/v1/sweeps/{sweep.id}/stop/")
    others = [sweep.run(part) for part in ("baseline", 1, "winner")]
    delete(f"runs/{arm.id}/?force=true")
    assert client.get("/api/v1/sweeps/").json()["results"] == []
    for run in others:
        assert web(member).get(f"/runs/{run.id}/").status_code == 200


def test_the_page_says_what_depends_on_a_thing_and_then_deletes_it(browse, member, temporary_storage):
    make_worker()
    task_set_of(member)
    upload = member.team.uploads.get()
    run = marked_run(member, inputs=[{"name": "rows", "upload": str(upload.id)}])
    page = browse(member, "/tasks/uploads/")
    screenshot(page, "uploads")
    page.get_by_role("link", name="Delete sums.csv").click()
    page.get_by_role("heading", name="Delete this upload?").wait_for()
    assert_accessible(page)
    screenshot(page, "delete-upload")
    page.get_by_role("link", name="Marked").click()
    page.get_by_label("More actions").click()
    page.get_by_role("link", name="Delete…").click()
    page.get_by_text("The uploads that it was given stay").wait_for()
    screenshot(page, "delete-run")
    page.get_by_role("button", name="Delete for good").click()
    page.get_by_text("Marked was deleted.").wait_for()
    assert not (temporary_storage / "runs" / str(run.id)).exists()


def test_a_run_whose_input_was_deleted_says_so_in_place_of_resuming(client, member, delete):
    upload = store_upload(member, "data.csv", io.BytesIO(b"rows"))
    run = finish(start(queued_run(member, inputs=[{"name": "rows", "upload": str(upload.id)}])), "stopped")
    delete(f"uploads/{upload.id}/?force=true")
    assert "data.csv, which has been deleted" in client.post(f"/api/v1/runs/{run.id}/resume/").json()["detail"]


def test_a_worker_removes_what_it_had_set_aside_of_a_deleted_run(client, member, delete, settings, tmp_path):
    settings.DATA_DIR = tmp_path
    gone, kept = (finish(start(queued_run(member))) for _ in range(2))
    for name in ("unstored", "undelivered/notes", f"undelivered/{gone.id}/work", f"undelivered/{kept.id}"):
        (tmp_path / name).mkdir(parents=True)
    delete(f"runs/{gone.id}/")
    poll(gone.worker, tmp_path / "jobs")
    assert {path.name for path in (tmp_path / "undelivered").iterdir()} == {"notes", str(kept.id)}
