from decimal import Decimal
from importlib import import_module

import pytest
from django.apps import apps

from recipes.models import Qualification
from runs.models import Run
from tests.plans.forms import api_body_of, fields_of, submit, text_of
from tests.support.runs import QUICKSTART, make_worker, mark_qualified

PAGE = f"/recipes/{QUICKSTART}/"


@pytest.fixture
def qualified(owner):
    make_worker()
    return mark_qualified(owner)


def launched():
    return Run.objects.filter(managed__is_qualification=False).order_by("created_at")


def preview(client, **changes):
    return client.post(f"{PAGE}preview/", fields_of(client.get(PAGE)) | changes)


def test_an_unavailable_recipe_says_why_and_can_be_qualified(web, member):
    client = web(member)
    assert "No worker is online. Start one with <code>heldout worker</code>." in client.get("/recipes/").text
    assert f"{PAGE}qualify/" not in client.get("/recipes/").text

    make_worker()
    assert "It has not qualified yet" in text_of(client.get("/recipes/"))
    first, second = client.post(f"{PAGE}qualify/"), client.post(f"{PAGE}qualify/")
    assert first.url == second.url == f"/runs/{Run.objects.get().id}/"
    assert "Watch it qualify" in text_of(client.get("/recipes/"))


def test_an_unqualified_recipe_has_no_estimate_and_does_not_launch(web, member):
    make_worker()
    response = submit(web(member), PAGE)
    assert response.status_code == 409
    assert "is not available" in text_of(response)
    assert "Estimated cost unavailable" in text_of(web(member).get(PAGE))
    assert not Run.objects.exists()


def test_a_failed_qualification_shows_its_cause(web, member, qualified):
    check = {"name": "The model loads", "passed": False, "detail": "<b>The model</b> could not be downloaded."}
    warning = {"name": "Replies end in time", "passed": False, "blocking": False, "detail": "Most are cut off."}
    Qualification.objects.update(passed=False, checks=[warning, check])
    # The first release stored its checks without `blocking`.
    import_module("recipes.migrations.0007_blocking_checks").mark_checks_as_blocking(apps, None)
    assert [each["blocking"] for each in Qualification.objects.get().checks] == [False, True]
    for url in ("/recipes/", PAGE):
        assert "<b>The model</b> could not be downloaded." in text_of(web(member).get(url))


def test_the_review_shows_what_is_fixed_and_what_it_will_take(web, member, qualified):
    text = text_of(web(member).get(PAGE))
    for fact in ("SmolLM2-135M-Instruct", "12fd25f77366", "chain_sum", "GRPOTrainer", "adapter/**"):
        assert fact in text
    # 10 s of set-up, twice 200 tasks of 0.1 s and 40 steps of 2 s, at $3.60 an hour.
    assert "Estimated time 2m 10s Estimated cost $0.13" in text
    assert "assuming that 20% of tasks change outcome" in text


def test_the_preview_agrees_with_the_api_and_allocates_nothing(web, api, member, qualified):
    response = preview(web(member), tasks="1,000", changed_share="0.5")
    answer = api(member).post("/api/v1/runs/preview/?changed_share=0.5", api_body_of(response)).json()
    assert answer["detectable_effect"]["tasks"] == 1000
    assert f"+{answer['detectable_effect']['difference'] * 100:.1f} points" in text_of(response)
    assert f"Estimated cost ${answer['estimate']['cost']}" in text_of(response)
    assert not launched()


def test_too_few_tasks_detect_nothing(web, member, qualified):
    assert "No gain can be detected reliably on 5 tasks" in text_of(preview(web(member), tasks="5"))


def test_the_launch_is_the_api_call_that_the_page_showed(web, member, qualified):
    typed = {"tasks": " 1,000 ", "spending_limit": " $1,000.50 ", "time_limit": "1h 30m", "name": 'Ann\'s "first"'}
    shown = api_body_of(preview(web(member), **typed))
    response = submit(web(member), PAGE, **typed)
    run = launched().get()
    assert response.url == f"/runs/{run.id}/"
    assert run.request == shown
    assert (run.spending_limit, run.time_limit, run.config["tasks"]) == (Decimal("1000.50"), 5400, 1000)


def test_a_double_click_launches_once_and_a_changed_form_launches_again(web, member, qualified):
    client = web(member)
    fields = fields_of(client.get(PAGE))
    assert client.post(PAGE, fields).url == client.post(PAGE, fields).url
    assert launched().count() == 1
    client.post(PAGE, fields | {"seed": "1"})
    submit(client, PAGE)
    assert launched().count() == 3


def test_controls_start_their_own_runs(web, member, qualified):
    assert "This starts 3 runs" in text_of(preview(web(member), seeds="2", random_rewards="on"))
    submit(web(member), PAGE, seeds="2", random_rewards="on")
    assert sorted(run.managed.arm for run in launched()) == ["random_rewards", "real", "real"]


def test_evaluating_ignores_the_hidden_training_fields(web, member, qualified):
    submit(web(member), PAGE, mode="evaluate", steps="many", random_rewards="on")
    assert launched().get().plan == {"baseline": 200}


@pytest.mark.parametrize(
    ("field", "typed", "cause"),
    [
        ("spending_limit", "1,5", "it could be 1.5 or 15"),
        ("spending_limit", "", "Set a spending limit"),
        ("spending_limit", "0", "greater than 0"),
        ("tasks", "99,999", "held-out tasks, fewer than 99,999"),
        ("steps", "0", "greater than or equal to 1"),
        ("time_limit", "5", "needs a unit"),
    ],
)
def test_a_mistake_is_named_beside_its_field_and_the_rest_is_kept(web, member, qualified, field, typed, cause):
    response = submit(web(member), PAGE, name="kept", **{field: typed})
    assert response.status_code == 400
    assert cause in response.context["form"].errors[field][0]
    assert (fields_of(response)["name"], fields_of(response)[field]) == ("kept", typed)
    assert not launched()


def test_a_clone_of_a_recipe_run_opens_the_recipe_with_its_settings(web, member, qualified):
    client = web(member)
    submit(client, PAGE, tasks="64", seed="7", tags="a, b")
    original = launched().get()
    submit(client, client.get(f"/new/?clone={original.id}").url)
    assert launched().last().request == original.request
    assert launched().count() == 2


def test_a_viewer_reviews_but_cannot_launch(web, viewer, qualified):
    assert "A viewer can plan a run, but not launch it." in text_of(web(viewer).get(PAGE))
    assert submit(web(viewer), PAGE).status_code == 403
    assert web(viewer).post(f"{PAGE}qualify/").status_code == 403
    assert web(viewer).get("/recipes/nothing/").status_code == 404
