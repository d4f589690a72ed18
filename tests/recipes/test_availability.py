"""The rules around qualification. tests/journeys holds a real one."""

import pytest

from recipes.models import ManagedRun
from runs.models import Run, Worker
from runs.protocol.vocabulary import Status
from tests.support.runs import QUICKSTART, finish, make_worker, mark_qualified, start

RECIPE = f"/api/v1/recipes/{QUICKSTART}/"
RUNS = "/api/v1/runs/"
LAUNCH = {"recipe": QUICKSTART, "spending_limit": "1.00"}


@pytest.fixture
def client(api, owner):
    return api(owner)


@pytest.fixture
def qualified(owner):
    make_worker()
    return mark_qualified(owner)


def test_an_unavailable_recipe_says_why_and_cannot_be_launched(client):
    assert "No worker is online" in client.get(RECIPE).json()["unavailable_reason"]
    make_worker(labels={"device": "cpu"})
    assert "training libraries" in client.get(RECIPE).json()["unavailable_reason"]
    make_worker()
    assert "not qualified yet" in client.get(RECIPE).json()["unavailable_reason"]
    assert client.post(RUNS, LAUNCH).status_code == 409
    assert not Run.objects.exists()


def test_a_qualification_says_nothing_of_any_other_recipe(client, qualified):
    recipes = client.get("/api/v1/recipes/").json()["results"]
    assert [recipe["id"] for recipe in recipes if recipe["available"]] == [QUICKSTART]
    assert any("CUDA GPU" in (recipe["unavailable_reason"] or "") for recipe in recipes)


def test_asking_twice_starts_one_qualification(client):
    make_worker()
    assert len({client.post(f"{RECIPE}qualify/").json()["id"] for _ in range(2)}) == 1


def test_a_lost_qualification_does_not_keep_another_from_starting(client):
    make_worker()
    lost = client.post(f"{RECIPE}qualify/").json()["id"]
    start(Run.objects.get(pk=lost))
    Run.objects.update(status=Status.LOST)
    assert "not qualified yet" in client.get(RECIPE).json()["unavailable_reason"]
    assert client.post(f"{RECIPE}qualify/").json()["id"] != lost


def test_a_qualification_that_has_failed_says_so_before_its_evidence_is_sealed(client):
    make_worker()
    start(Run.objects.get(pk=client.post(f"{RECIPE}qualify/").json()["id"]))
    Run.objects.update(status=Status.FAILED, reason="The disk is full.")
    recipe = client.get(RECIPE).json()
    assert (recipe["unavailable_reason"], recipe["launchable"]) == (
        "Its qualification failed. The disk is full.",
        False,
    )


def test_finishing_without_evidence_does_not_qualify(client):
    make_worker()
    finish(start(Run.objects.get(pk=client.post(f"{RECIPE}qualify/").json()["id"])))
    recipe = client.get(RECIPE).json()
    assert (recipe["available"], recipe["qualification"]["passed"]) == (False, False)


@pytest.mark.parametrize("changed", ["runtime", "recipe"])
def test_after_a_change_the_next_launch_waits_for_a_new_qualification_and_fails_with_it(client, qualified, changed):
    if changed == "runtime":
        Worker.objects.update(labels={"device": "cpu", "training": "runtime-2"})
    else:
        ManagedRun.objects.update(recipe_digest="older")
    assert f"The {changed} has changed" in client.get(RECIPE).json()["unavailable_reason"]
    first, second = (client.post(RUNS, LAUNCH).json() for _ in range(2))
    assert "qualification" in first["waiting_for"]
    qualification = Run.objects.get(managed__is_qualification=True, status=Status.QUEUED)
    finish(start(qualification), Status.FAILED, "The model could not be downloaded.")
    for waiting in (first, second):
        ended = client.get(f"{RUNS}{waiting['id']}/").json()
        assert (ended["status"], ended["cost"]) == ("failed", "0.00")
        assert "could not be downloaded" in ended["reason"]


def test_a_preview_estimates_from_the_measured_speeds_and_allocates_nothing(api, client, viewer, qualified):
    body = LAUNCH | {"settings": {"tasks": 100, "steps": 30}}
    preview = client.post(f"{RUNS}preview/", body).json()
    assert (preview["estimate"]["seconds"], preview["estimate"]["cost"], preview["blockers"]) == (90, "0.09", [])
    assert 0.1 < preview["detectable_effect"]["difference"] < 0.15
    assert "viewer" in api(viewer).post(f"{RUNS}preview/", body).json()["blockers"][0]["detail"]
    assert Run.objects.count() == 1


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"recipe": "unknown"}, "recipe"),
        ({"settings": {"tasks": 5000}}, "settings.tasks"),
        ({"settings": {"steps": 0}}, "settings.steps"),
        ({"settings": {"steps": -3}}, "settings.steps"),
        ({"settings": {"learning_rate": 1}}, "settings.learning_rate"),
        ({"spending_limit": None}, "spending_limit"),
        ({"mode": "train"}, "mode"),
        ({"mode": "evaluate", "controls": {"seeds": 2}}, "controls"),
    ],
    ids=str,
)
def test_bad_settings_name_their_field_and_allocate_nothing(client, qualified, changes, field):
    response = client.post(RUNS, LAUNCH | changes)
    assert (response.status_code, response.json()["field"]) == (400, field)
    assert Run.objects.count() == 1


def test_controls_share_the_one_spending_limit(client, qualified):
    client.post(RUNS, LAUNCH | {"controls": {"seeds": 2, "random_rewards": True}})
    runs = client.get(f"{RUNS}?status=queued&sort=created_at").json()["results"]
    assert [run["name"].split(", ")[1] for run in runs] == ["seed 0", "seed 1", "random rewards"]
    assert client.get("/api/v1/spending/").json()["reserved"] == "0.999999"


def test_evaluating_the_base_model_plans_a_baseline_only(client, qualified):
    run = client.post(RUNS, LAUNCH | {"mode": "evaluate", "settings": {"tasks": 20}}).json()
    assert run["plan"] == {"baseline": 20}
