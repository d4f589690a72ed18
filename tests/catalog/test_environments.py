import re

import pytest

from environments.adapters.textarena import GAMES
from environments.catalog import all_entries
from environments.check.findings import NAMES
from recipes.models import Qualification
from runs.models import Worker
from tests.plans.forms import text_of
from tests.support.runs import COMMAND, make_worker, mark_qualified

LIST = "/api/v1/environments/"
CHAIN_SUM = "reasoning-gym.chain_sum"


def ids(client, query=""):
    return [row["id"] for row in client.get(f"{LIST}?{query}").json()["results"]]


def test_status_follows_the_workers_and_the_qualification(api, owner):
    client = api(owner)

    def statuses():
        names = (CHAIN_SUM, "reasoning-gym.gcd", "reasoning-gym.countdown", "reasoning-gym.syllogism", "textarena.2048")
        return [client.get(f"{LIST}{name}/").json()["status"] for name in names]

    make_worker(labels={"device": "cpu"})
    assert statuses() == ["reference"] * 5
    assert "An online worker that has Reasoning Gym" in client.get(f"{LIST}{CHAIN_SUM}/").json()["missing"][0]
    make_worker()
    assert statuses() == ["runnable", "runnable", "reference", "reference", "reference"]
    mark_qualified(owner)
    assert statuses() == ["recipe", "runnable", "reference", "reference", "reference"]
    assert ids(client, "status=recipe") == ids(client)[:1] == [CHAIN_SUM]
    make_worker(labels={"device": "cpu", "training": "runtime-1", "sandbox": "bubblewrap", "adapter textarena": "1"})
    assert statuses() == ["recipe", "runnable", "runnable", "reference", "runnable"]
    Worker.objects.update(heartbeat_at=None)
    assert statuses() == ["reference"] * 5


def test_every_game_and_page_is_reached_from_its_projects_entry(api, web, owner):
    make_worker(labels={"device": "cpu", "training": "runtime-1", "adapter textarena": "1", "adapter miniwob": "1"})
    client, pages = api(owner), web(owner)
    assert ids(client, "project=textarena&status=runnable") == ids(client, "project=textarena")
    linked = re.findall(r'href="/catalog/textarena\.([^/]+)/"', pages.get("/catalog/textarena/").text)
    assert sorted(linked) == sorted(GAMES)
    for name in GAMES:
        body = {"id": name, "environment": {"catalog": f"textarena.{name}"}}
        assert client.post("/api/v1/recipes/", body).status_code == 201
    for project in ("textarena", "miniwob"):
        text = text_of(pages.get(f"/catalog/{project}/"))
        assert "Heldout has an adapter for it" in text and "Build a recipe" in text and "Try it" not in text
        assert 'name="environment__name"' in pages.get(f"/recipes/new/?environment={project}").text
    body = {"id": "tabs", "environment": {"catalog": "miniwob", "name": "click-tab"}}
    assert client.post("/api/v1/recipes/", body).status_code == 201
    assert "The recipe tabs" in text_of(pages.get("/catalog/miniwob/"))


def test_the_check_is_shown_and_a_qualification_adds_the_models_part(api, web, owner):
    make_worker()
    learnable = {"name": NAMES["learnable"], "passed": False, "blocking": False, "detail": "It never passed."}
    Qualification.objects.filter(pk=mark_qualified(owner).pk).update(checks=[learnable])
    shipped, qualified = api(owner).get(f"{LIST}{CHAIN_SUM}/").json()["checks"]
    assert {"right", "junk", "constant", "deterministic", "distinct"} <= {each["key"] for each in shipped["findings"]}
    assert [(each["key"], each["result"]) for each in qualified["findings"]] == [("learnable", "warning")]
    assert "It never passed." in text_of(web(owner).get(f"/catalog/{CHAIN_SUM}/"))

    unsound = api(owner).get(f"{LIST}reasoning-gym.game_of_life_halting/").json()["unsound"]
    text = text_of(web(owner).get("/catalog/reasoning-gym.game_of_life_halting/"))
    assert unsound in text and "Try it" not in text and "Build a recipe" not in text


def test_only_an_available_recipe_offers_launch_and_a_reference_says_what_is_missing(web, api, owner):
    make_worker()
    mark_qualified(owner)
    client = web(owner)
    rows = api(owner).get(LIST).json()["results"]
    for row in {(row["project"], row["status"]): row for row in rows}.values():
        text = text_of(client.get(f"/catalog/{row['id']}/"))
        assert ("Launch" in text) == (row["status"] == "recipe")
        assert "Open custom workload" in text
        missing = [sentence.replace("`", "") for sentence in row["missing"]]
        assert all(sentence in text for sentence in [*missing, *row["traps"], row["grading"], row["licence"]])
        assert ("Illustration" in text) == (row["project"] != "reasoning-gym")
    assert all(bool(row["missing"]) == (row["status"] == "reference") for row in rows)


@pytest.mark.parametrize(
    ("query", "first"),
    [("chain_sum", CHAIN_SUM), ("  CHAIN  sum ", CHAIN_SUM), ("MiniWoB++", "miniwob"), ("wordl", "textarena.wordle")],
)
def test_search_puts_the_named_entry_first(api, viewer, query, first):
    assert api(viewer).get(LIST, {"q": query}).json()["results"][0]["id"] == first


def test_each_count_is_what_choosing_that_value_gives(api, viewer):
    client = api(viewer)
    counts = client.get(f"{LIST}?q=grid&goal=spatial").json()["counts"]
    for facet in ("project", "category"):
        for value, count in counts[facet].items():
            assert len(ids(client, f"q=grid&goal=spatial&{facet}={value}")) == count
    assert counts["goal"]["planning"] == len(ids(client, "q=grid&goal=planning")) > 0


def test_values_of_one_filter_widen_and_blank_ones_are_ignored(api, viewer):
    client = api(viewer)
    assert {each.partition(".")[0] for each in ids(client, "project=officeqa&project=AppWorld")} == {
        "appworld",
        "officeqa",
    }
    assert len(ids(client, "q=&task=&project=&category=&goal=&status=")) == len(all_entries())
    assert len(ids(client, "project=Reasoning Gym")) == 105


def test_an_unknown_value_is_named_by_the_api_and_removable_on_the_page(api, web, viewer):
    problem = api(viewer).get(f"{LIST}?goal=flying")
    assert (problem.status_code, problem.json()["field"]) == (400, "goal")
    page = web(viewer).get("/catalog/?q=sum&goal=<b>")
    assert "No environment matches" in page.text and "<b>" not in page.text
    assert 'href="/catalog/?q=sum"' in page.text


def test_the_page_shows_what_the_api_lists_in_few_queries(api, web, viewer, django_assert_max_num_queries):
    query, client = "q=word&task=game", web(viewer)
    with django_assert_max_num_queries(12):
        page = client.get(f"/catalog/?{query}")
    assert [row.entry.id for row, _ in page.context["rows"]] == ids(api(viewer), query) != []


def test_a_saved_environment_is_private_and_follows_the_account(api, web, member, owner):
    for _ in range(2):
        assert api(member).put(f"{LIST}miniwob/saved/").status_code == 204
    web(member).post("/catalog/harbor/save/", {"saved": "true"})
    assert ids(api(member), "saved=true") == ["harbor", "miniwob"]
    assert ids(api(owner), "saved=true") == []
    assert "MiniWoB++" in text_of(web(member).get("/drafts/"))

    api(member).delete(f"{LIST}miniwob/saved/")
    web(member).post("/catalog/harbor/save/", {"saved": "false"})
    assert ids(api(member), "saved=true") == []
    assert api(member).put(f"{LIST}nothing/saved/").status_code == 404


def test_officeqa_launches_for_evaluation_only(api, member):
    client, body = api(member), COMMAND | {"environment": "officeqa"}
    assert client.get(f"{LIST}officeqa/").json()["evaluation_only"] is True
    assert client.post("/api/v1/runs/", body).json()["field"] == "environment"
    assert client.post("/api/v1/runs/", body | {"mode": "evaluate"}).status_code == 201
