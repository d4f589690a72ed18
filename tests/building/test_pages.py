import io

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from environments.actions import store_grader_file
from recipes.definition import find_recipe
from recipes.queries.recipes import recipe_of
from runs.models import Run
from tests.building.own import saved
from tests.building.test_api import GRADER
from tests.plans.forms import fields_of, text_of
from tests.support.runs import QUICKSTART


@pytest.fixture
def pages(web, member, client):
    return web(member)


def build(pages, query, **changes):
    url = f"/recipes/new/?{query}"
    return pages.post(url, fields_of(pages.get(url)) | changes)


def test_the_defaults_of_page_and_api_agree_and_saving_starts_the_qualification(pages, client, task_set):
    assert "Your task sets" in pages.get("/recipes/new/").text
    answer = build(pages, f"task_set={task_set.id}", qualify="")
    assert (answer.url, Run.objects.get().name) == ("/recipes/sums@1/", "Qualify sums@1")
    assert "You can launch now" in text_of(pages.get(answer.url))
    saved(client, 200)
    assert fields_of(pages.get(f"/recipes/new/?task_set={task_set.id}"))["id"] == "sums-2"


def test_a_stale_builder_does_not_supersede_a_newer_version_unasked(pages, client):
    saved(client)
    stale = fields_of(pages.get(url := "/recipes/new/?from=sums"))
    assert build(pages, "from=sums", trainer__learning_rate="1e-5").url == "/recipes/sums@2/"
    refused = pages.post(url, stale | {"title": "Mine"})
    assert refused.status_code == 409 and "someone saved sums@2" in text_of(refused)
    assert fields_of(refused)["title"] == "Mine"
    assert pages.post(url, fields_of(refused)).url == "/recipes/sums@3/"


def test_editing_a_recipe_keeps_all_that_was_not_changed(pages, client, member):
    file = store_grader_file(member, "grade.py", io.BytesIO(GRADER))
    parts = [
        {"kind": "numeric", "relative_tolerance": 0.01, "decimal_mark": "comma"},
        {"kind": "format", "role": "gate", "weight": 0, "tags": ["think", "answer"]},
        {"kind": "python", "role": "shaping", "weight": -0.25, "sha256": file.sha256, "function": "reward"},
    ]
    saved(
        client,
        grader={"answer": {"place": "tag", "text": "answer"}, "parts": parts},
        model={"folder": "tiny"},
        prompt={"system": "One.\nTwo.", "template_options": {"enable_thinking": False}},
        trainer={"open": []},
        warm_start={"examples": 7},
    )
    assert build(pages, "from=sums").url == "/recipes/sums@1/"
    assert build(pages, "from=sums", trainer__learning_rate="1e-5").url == "/recipes/sums@2/"
    assert "This is an earlier version" in text_of(pages.get("/recipes/sums@1/"))


def test_another_model_does_not_get_the_revision_of_the_first(pages, member):
    other = find_recipe("arithmetic-360m").model
    assert build(pages, f"from={QUICKSTART}", id="copy", model__id=other.id).status_code == 302
    assert recipe_of(member.team, "copy").model == other


def test_a_recipe_can_have_no_system_prompt_and_keeps_that(pages, member, task_set):
    build(pages, f"task_set={task_set.id}", no_system="on", prompt__system="Hidden.")
    assert recipe_of(member.team, "sums").prompt.system == ""
    assert build(pages, "from=sums").url == "/recipes/sums@1/"


def test_a_level_replaces_the_settings_that_the_form_began_with(pages, member):
    assert build(pages, "environment=harbor", environment__level="hard", id="shell").status_code == 302
    recipe = recipe_of(member.team, "shell")
    assert recipe.environment.settings == {"difficulty": "hard"}
    assert recipe.harnesses == recipe_of(member.team, "harnesses-135m").harnesses
    build(pages, f"from={QUICKSTART}", environment__settings="min_terms = 3\nmax_terms = 4")
    assert recipe_of(member.team, "chain-sum").environment.settings == {"min_terms": 3, "max_terms": 4}


def test_a_server_needs_an_address_that_the_operator_allows(pages, member, monkeypatch):
    typed = {"environment__name": "echo", "environment__url": "http://127.0.0.1:9"}
    refused = build(pages, "environment=openenv", **typed)
    assert "not allowed" in refused.context["form"].errors["environment__url"][0]
    monkeypatch.setenv("HELDOUT_ENVIRONMENT_HOSTS", "127.0.0.1:9")
    build(pages, "environment=openenv", **typed)
    assert recipe_of(member.team, "openenv").environment.settings == {"url": "http://127.0.0.1:9"}


def test_a_refusal_is_beside_its_field_and_loses_nothing(pages, task_set):
    typed = {"parts-2-kind": "regex", "parts-2-pattern": "(", "parts-2-max_characters": "x", "prompt__system": "Mine."}
    refused = build(pages, f"task_set={task_set.id}", **typed, trainer__temperature="9", warm_start__epochs="x")
    form = refused.context["form"]
    assert (refused.status_code, list(form.errors), list(form.parts[2].errors)) == (
        400,
        ["trainer__temperature"],
        ["pattern"],
    )
    assert fields_of(refused).items() >= typed.items()


def test_a_file_is_imported_and_exported(pages):
    file = SimpleUploadedFile("sums.toml", b'id = "sums"\n[environment]\ntask_set = "sums"\n')
    assert pages.post("/recipes/new/import/", {"file": file}).url == "/recipes/sums@1/"
    assert 'kind = "numeric"' in pages.get("/recipes/sums@1/export/").text
    assert "sums@1" in pages.get("/recipes/").text
