"""What a run pays for cloud sandboxes, and what it is told where no worker offers them."""

from decimal import Decimal

import pytest

from recipes.actions.endpoints import RunAccount
from recipes.compile import JobRequest, Settings, compile_job
from recipes.queries.recipes import recipe_of
from runs.protocol.endpoints import LimitReached
from runs.runtimes.cloud import BadPrices, Booking, offered_providers
from tests.building.own import saved
from tests.harbor.test_import import GIT, SOUND, checked
from tests.pages.reading import text_of
from tests.support.runs import make_worker, start
from workers.sandboxes import MeteredSandboxes


def test_a_sandbox_is_charged_whole_before_it_starts_and_then_for_its_time(api, web, member, monkeypatch):
    monkeypatch.setenv("HELDOUT_SANDBOX_PRICES", "e2b=1.2/0.6")
    assert api(member).post("/api/v1/harbor/tasks/", GIT | {"sandbox": "e2b"}).status_code == 201
    run = start(member.team.runs.get())
    assert run.specification.needs_gateway
    sandboxes = MeteredSandboxes("e2b", RunAccount(run, lambda: 0, lambda: None))
    # A tenth of a cent a second, of a limit of one dollar.
    booking = Booking(trial="first", cpus=2, memory_mb=1500, seconds=900)
    key = sandboxes.book(booking)
    assert member.team.runs.get().cost == Decimal("0.9")
    # For a separate verifier. To wait would be to wait for itself.
    with pytest.raises(LimitReached):
        sandboxes.book(booking)
    sandboxes.settle(key, 200)
    with pytest.raises(LimitReached, match=r"could cost \$0\.90"):
        sandboxes.book(booking)
    assert member.team.runs.get().cost == Decimal("0.2")
    assert "sandboxes:e2b, by the second" in text_of(web(member).get(f"/runs/{run.id}/details/"))


def test_a_provider_is_opened_by_its_price_and_its_key_together(monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", "key")
    monkeypatch.delenv("MODAL_TOKEN_SECRET", raising=False)
    assert offered_providers() == []
    monkeypatch.setenv("HELDOUT_SANDBOX_PRICES", "e2b=0.05/0.02, modal=1/1")
    assert offered_providers() == ["e2b"]
    monkeypatch.setenv("HELDOUT_SANDBOX_PRICES", "e2b=0.05")
    with pytest.raises(BadPrices, match="entries such as"):
        offered_providers()


def test_a_recipe_in_the_cloud_needs_an_image_and_a_worker_that_offers_it(api, member):
    make_worker()
    plan, suite = {"training": ["pi-minimal"], "evaluation": ["pi-minimal"], "sandbox": "e2b"}, {"adapter": "harbor"}
    assert "name no image" in saved(api(member), 400, environment=suite, harnesses=plan)["detail"]
    built = saved(api(member), environment=suite, harnesses=plan | {"image": "debian"})
    assert "sets E2B_API_KEY and HELDOUT_SANDBOX_PRICES" in str(built)


def test_a_recipe_takes_the_sandbox_and_secrets_that_its_tasks_were_checked_with(api, member, tmp_path):
    make_worker()
    api(member).post("/api/v1/harbor/tasks/", GIT)
    checked(member.team.runs.get(), tmp_path, SOUND)
    task_set = member.team.task_sets.get()
    task_set.report |= {"sandbox": "e2b", "secrets": ["JUDGE_KEY"]}
    task_set.save()
    built = saved(api(member), environment={"task_set": "tasks"})
    recipe = recipe_of(member.team, built["id"])
    spec = compile_job(JobRequest(recipe=recipe, mode="evaluate", settings=Settings(tasks=1, steps=1)))
    assert (spec.cloud_sandbox, spec.secrets, spec.needs_gateway) == ("e2b", ["JUDGE_KEY"], True)
