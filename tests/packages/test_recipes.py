"""What a stored package does for recipes, the catalog and Try it."""

import io

import pytest

from environments.actions import store_package
from recipes.models import Play
from recipes.queries.recipes import inputs_of, recipe_of
from recipes.runtime import SANDBOX_LABEL, worker_labels
from tests.support.runs import make_worker

API = "/api/v1/"
RECIPE = {"id": "words", "environment": {"adapter": "verifiers", "name": "wordle"}}


@pytest.fixture
def store(member):
    def store(name="wordle", content=b"1", environments=None, owner=member):
        contents = {"python": "3.12", "distributions": {}, "environments": environments or {"verifiers": [name]}}
        return store_package(owner, name, io.BytesIO(content), origin=name, **contents)

    return store


def test_a_recipe_pins_the_newest_package_that_has_its_environment(api, member, store):
    older, newer, _ = store(), store(content=b"2"), store("other", b"3")
    client = api(member)
    for asked, package in (({}, newer), ({"package": older.sha256}, older), ({"package": "wordle"}, newer)):
        saved = client.post(f"{API}recipes/", RECIPE | {"environment": RECIPE["environment"] | asked})
        recipe = recipe_of(member.team, saved.json()["id"])
        assert recipe.environment.settings == {"package": package.sha256}
        assert [file.path for item in inputs_of(recipe) for file in item.files] == [f"{package.sha256}.tar"]
    store(content=b"4")
    exported = client.get(f"{API}recipes/words/export/?format=json").json()
    assert client.post(f"{API}recipes/", exported).json()["id"] == recipe.id
    refused = client.delete(f"{API}packages/{newer.id}/?force=true")
    assert refused.status_code == 409 and "Delete the recipe first" in refused.text


@pytest.mark.parametrize(
    ("environment", "problem"),
    [
        ({"adapter": "inspect"}, "heldout environments install inspect-ai"),
        ({"package": "theirs"}, "no package 'theirs'"),
        ({"settings": {"package": "theirs"}}, "no package 'theirs'"),
        ({"adapter": "reasoning_gym", "name": "chain_sum", "package": "wordle"}, "is for verifiers"),
        ({"settings": {"pass": 1}}, "pass"),
    ],
)
def test_a_recipe_needs_a_package_of_its_own_team_that_fits(api, member, outsider, store, environment, problem):
    store()
    store("theirs", b"2", {"verifiers": ["wordle"], "inspect": []}, outsider)
    refused = api(member).post(f"{API}recipes/", RECIPE | {"environment": RECIPE["environment"] | environment})
    assert refused.status_code == 400 and problem in refused.json()["detail"]


def test_the_catalog_and_try_it_follow_the_teams_packages(api, web, member, outsider, store):
    make_worker(labels=worker_labels() | {SANDBOX_LABEL: "bubblewrap"})

    def status(who):
        return api(who).get(f"{API}environments/verifiers/").json()["status"]

    assert status(member) == "reference"
    package = store()
    assert (status(member), status(outsider)) == ("runnable", "reference")
    assert web(member).get("/recipes/new/?environment=verifiers.wordle").status_code == 200
    assert api(outsider).post(f"{API}plays/", {"environment": "verifiers.wordle"}).status_code == 400
    assert web(member).post("/try/", {"environment": "verifiers.wordle"}, follow=True).status_code == 200
    assert Play.objects.get().table["inputs"][0]["files"][0]["sha256"] == package.sha256


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"requirements": ["--index-url https://example.org"]},
        {"requirements": ["a\nb"]},
        {"requirements": ["a @ https://me:secret@example.org/a.whl"]},
        {"requirements": ["a"], "indexes": ["https://me:secret@example.org/simple/"]},
        {"requirements": ["a"], "python": "3.9"},
        {"requirements": ["a"], "path": "inside"},
    ],
)
def test_an_install_is_refused_before_it_costs_anything(api, member, body):
    make_worker()
    assert api(member).post(f"{API}package-installs/", body | {"spending_limit": "50"}).status_code == 400
    assert not member.team.runs.exists()


def test_the_form_starts_an_install_and_the_pages_are_the_catalogs(web, member, store):
    make_worker(labels=worker_labels() | {SANDBOX_LABEL: "bubblewrap"})
    pages = web(member)
    assert "gem-llm" in pages.get("/packages/new/?requirement=gem-llm").text
    assert pages.post("/packages/new/", {"spending_limit": "50"}).status_code == 400
    sent = pages.post("/packages/new/", {"requirements": "gem-llm", "python": "3.12", "spending_limit": "50"})
    run = member.team.runs.get()
    assert (sent.url, run.request["requirements"]) == (f"/packages/installs/{run.id}/", ["gem-llm"])
    assert "the install ran none of them" in pages.get(f"/packages/{store().id}/").text
    for path in ("/packages/", sent.url):
        assert 'data-section="catalog" aria-current="page"' in pages.get(path).text
