import io
import json

import pytest

from environments.actions import store_grader_file
from recipes.compile import QUALIFICATION_PATH
from recipes.definition import all_recipes
from runs.models import Run, Worker
from tests.building.own import saved, task_set_of
from tests.evidence.builders import ScriptedJob, managed_run
from tests.support.runs import QUICKSTART, finish, mark_qualified, start

GYM = {"catalog": "reasoning-gym.chain_sum"}
SUITE = {"adapter": "harbor"}
GRADER = b"def reward(completions, **kwargs):\n    return [1.0 for _ in completions]\n"


def launched(client, recipe, status=201, **body):
    response = client.post("/api/v1/runs/", {"recipe": recipe, "spending_limit": "5"} | body)
    assert response.status_code == status, response.content
    return Run.objects.get(pk=response.json()["id"]) if status == 201 else response.json()["detail"]


def listed(client):
    return [row["id"] for row in client.get("/api/v1/recipes/").json()["results"] if not row["shipped"]]


def test_a_task_set_is_enough_and_the_recipe_launches_after_its_own_qualification(client, member, task_set):
    mark_qualified(member)
    recipe = saved(client)
    assert (recipe["id"], recipe["available"], recipe["grader"]["parts"][0]["kind"]) == ("sums@1", False, "numeric")
    assert recipe["defaults"]["tasks"] == recipe["max_tasks"] == task_set.splits["held_out"]
    assert "not qualified yet" in launched(client, "sums", 409)
    mark_qualified(member, "sums")
    spec = launched(client, "sums").specification
    assert (spec.job["recipe"]["id"], spec.inputs[0].files[0].sha256) == ("sums@1", task_set.sha256)


def test_a_change_is_a_new_version_and_the_old_one_still_resumes_and_reproduces(client, member):
    saved(client)
    mark_qualified(member, "sums")
    old = finish(start(launched(client, "sums")), "stopped", "user")
    assert saved(client, 200)["id"] == "sums@1"
    assert saved(client, trainer={"learning_rate": 1e-4})["available"] is False
    assert listed(client) == ["sums@2"]
    assert [row["id"] for row in client.get("/api/v1/recipes/sums/versions/").json()["results"]] == ["sums@2", "sums@1"]
    assert client.delete("/api/v1/recipes/sums/").status_code == 204
    assert listed(client) == []
    limit = {"spending_limit": "5"}
    for action in ("resume", "reproduce"):
        again = Run.objects.get(pk=client.post(f"/api/v1/runs/{old.id}/{action}/", limit).json()["id"]).specification
        assert (again.job, again.inputs) == (old.specification.job, old.specification.inputs)


def test_another_team_neither_sees_a_recipe_nor_shares_its_qualification(client, api, member, outsider):
    saved(client, environment=GYM)
    mark_qualified(member, "sums")
    other = api(outsider)
    assert listed(other) == []
    assert {other.get(f"/api/v1/recipes/sums@1/{tail}").status_code for tail in ("", "export/", "versions/")} == {404}
    assert "sums@1" not in launched(other, "sums", 400).replace("'sums'", "")
    assert other.post("/api/v1/drafts/", {"recipe": "sums@1"}).status_code == 400
    assert "no task set" in saved(other, 400)["detail"]
    assert saved(other, environment=GYM)["launchable"] is False


def test_drafts_and_the_catalog_know_a_teams_recipe(client, member):
    saved(client, environment={"catalog": "reasoning-gym.leg_counting"})
    mark_qualified(member, "sums")
    assert client.get("/api/v1/environments/reasoning-gym.leg_counting/").json()["status"] == "recipe"
    draft = client.post("/api/v1/drafts/", {"recipe": "sums", "spending_limit": "5"}).json()
    assert client.post(f"/api/v1/drafts/{draft['id']}/launch/").json()["name"] == "sums@1"


def test_an_uploaded_grader_is_hashed_in_and_kept_until_the_recipe_is_deleted(client, member, task_set):
    file = store_grader_file(member, "grade.py", io.BytesIO(GRADER))
    saved(client, grader={"parts": [{"kind": "python", "sha256": file.sha256, "function": "reward"}]})
    paths = [f"/api/v1/graders/{file.id}/", f"/api/v1/task-sets/{task_set.id}/"]
    assert [client.delete(path).status_code for path in paths] == [409, 409]
    client.delete("/api/v1/recipes/sums/")
    assert [client.delete(path).status_code for path in paths] == [204, 204]


@pytest.mark.parametrize("kind", ["toml", "json"])
def test_an_export_saves_as_the_same_recipe(client, kind):
    parts = [{"kind": "regex", "pattern": r"(\d+)\s*$"}, {"kind": "format", "role": "shaping", "tags": ["answer"]}]
    prompt = {"system": 'Say "é" \\ \n\tand \x1b stop. '}
    recipe = saved(client, grader={"parts": parts}, prompt=prompt, model={"folder": "tiny"}, warm_start={})
    text = client.get(f"/api/v1/recipes/sums/export/?format={kind}").content.decode()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        again = client.post(
            "/api/v1/recipes/", text.replace("\n", "\r\n").encode(encoding), content_type="application/toml"
        )
        assert (again.status_code, again.json()["digest"]) == (200, recipe["digest"])


def test_an_edited_file_is_described_anew_unless_its_author_wrote_the_description(client):
    saved(client, grader={"parts": [{"kind": "numeric"}]})
    file = json.loads(client.get("/api/v1/recipes/sums/export/?format=json").content)
    file["grader"]["parts"][0]["relative_tolerance"] = 0.05
    assert saved(client, **file)["grader"]["description"].endswith("gives the expected number within 5%.")
    file["grader"]["description"] = "Close enough."
    assert saved(client, **file)["grader"]["description"] == "Close enough."


def test_every_shipped_recipe_can_be_copied(client, monkeypatch):
    monkeypatch.setenv("HELDOUT_ENVIRONMENT_HOSTS", "127.0.0.1,localhost")
    for recipe in all_recipes():
        file = json.loads(client.get(f"/api/v1/recipes/{recipe.id}/export/?format=json").content)
        copy, original = saved(client, **file | {"id": f"my-{recipe.id}"}), recipe.in_full()
        parts = ("model", "environment", "grader", "prompt", "warm_start", "harnesses")
        assert {name: copy[name] for name in parts} == {name: original.get(name) for name in parts}


def test_bad_choices_are_refused_by_field_and_store_nothing(client):
    server = {"adapter": "openenv", "name": "echo"}
    cases = [
        ({"id": "My Recipe"}, "id"),
        ({"id": QUICKSTART}, "id"),
        ({"model": {"folder": "../etc"}}, "model.folder"),
        ({"model": {"id": "a/b", "folder": "tiny"}}, "model"),
        ({"model": {"id": "a/b", "trust_remote_code": True}}, "model.trust_remote_code"),
        ({"environment": {"catalog": "fineenvs.watercolour"}}, "environment.catalog"),
        ({"environment": GYM | {"settings": {"min_term": 2}}}, "environment.settings"),
        ({"environment": GYM | {"level": "heroic"}}, "environment.level"),
        ({"environment": server | {"settings": {"url": "http://127.0.0.1:9"}}}, "environment.settings.url"),
        ({"environment": server}, "environment.settings"),
        ({"environment": SUITE | {"settings": {"difficulty": "x"}}}, "environment.settings"),
        ({"environment": SUITE, "harnesses": {"evaluation": ["nothing"]}}, "harnesses"),
        ({"environment": SUITE, "grader": {"kind": "last_number"}}, "grader.kind"),
        ({"harnesses": {"evaluation": ["pi-minimal"]}}, "harnesses"),
        ({"grader": {"kind": "environment"}}, "grader.kind"),
        ({"trainer": {"learning_rate": "NaN"}}, "trainer.learning_rate"),
        ({"trainer": {"open": ["algorithm"]}}, "trainer.open.0"),
        ({"defaults": {"tasks": 1000}}, "defaults.tasks"),
        ({"qualification": {"tasks": 1000}}, "qualification.tasks"),
    ]
    assert [saved(client, 400, **body)["errors"][0]["field"] for body, _ in cases] == [field for _, field in cases]
    broken = client.post("/api/v1/recipes/", b'id = "a"\n[model\n', content_type="application/toml")
    assert "line 2" in broken.json()["detail"]
    assert listed(client) == []


def test_a_set_that_is_only_for_evaluation_qualifies_and_launches_without_training(client, member):
    task_set_of(member, "exam", evaluation_only=True)
    saved(client, environment={"task_set": "exam"})
    assert mark_qualified(member, "sums").managed.mode == "evaluate"
    assert "evaluation only" in launched(client, "sums", 400)
    assert list(launched(client, "sums", mode="evaluate").plan) == ["baseline"]


def test_a_recipe_continues_only_a_verified_adapter_of_its_own_team(client, api, member, outsider):
    earlier = managed_run(member)
    model = {"run": str(earlier.id)}
    assert saved(client, 400, model=model, trainer={"lora_rank": 8})["errors"][0]["field"] == "trainer.lora_rank"
    assert "no run" in saved(api(outsider), 400, model=model, environment=GYM)["detail"]
    unfinished = launched(client, QUICKSTART)
    saved(client, 409, model={"run": str(unfinished.id)})

    saved(client, model=model, environment=GYM)
    mark_qualified(member, "sums")
    assert "validation tasks" in launched(client, "sums", 400, settings={"overrides": {"temperature": [1, 2]}})
    assert "cannot be lower" in launched(client, "sums", 400, settings={"overrides": {"lora_rank": 8}})
    # The scripted job scores its baseline on the bare model.
    bare = ScriptedJob(launched(client, "sums", settings={"tasks": 5, "steps": 1})).deliver()
    assert bare.evidence.comparison["detail"] == "The baseline was scored without the recipe's adapter."


def test_a_run_is_neither_resumed_nor_reproduced_on_a_folder_whose_files_have_changed(client, member):
    saved(client, model={"folder": "tiny"})
    first = mark_qualified(member, "sums")
    first.report |= {"model_digest": "first"}
    first.save()
    stopped = finish(start(launched(client, "sums")), "stopped", "user")
    Worker.objects.update(labels={"device": "cpu", "training": "runtime-2"})
    resumed = Run.objects.get(pk=client.post(f"/api/v1/runs/{stopped.id}/resume/").json()["id"])
    fresh, qualifying = launched(client, "sums"), ScriptedJob(resumed.waits_for)
    qualifying.outputs[QUALIFICATION_PATH] = json.dumps(first.report | {"model_digest": "second"}).encode()
    qualifying.deliver()
    assert [Run.objects.get(pk=run.pk).managed.job.model_digest for run in (resumed, fresh)] == ["first", "second"]
    refused = client.post(f"/api/v1/runs/{stopped.id}/reproduce/", {"spending_limit": "10"})
    assert "holds other files now" in refused.json()["detail"]
