"""Teachers on a real console: a paid endpoint in Chromium, and SmolLM2 360M teaching 135M. `-s` shows the figures."""

from decimal import Decimal

import pytest
from playwright.sync_api import expect

from tests.acceptance.training.test_verdicts import launched
from tests.endpoints import test_live
from tests.endpoints.test_live import token_cost
from tests.journeys.test_recipe import PATIENCE
from tests.support.browser import assert_accessible, screenshot

pytestmark = pytest.mark.timeout(3 * PATIENCE)
live = test_live.live

TAUGHT = b"""
id = "taught"
environment = { catalog = "reasoning-gym.chain_sum" }
prompt = { max_new_tokens = 24, brevity = true }
warm_start = { source = "teacher", teacher = "HuggingFaceTB/SmolLM2-360M-Instruct", examples = 16 }
distillation = { teacher = "HuggingFaceTB/SmolLM2-360M-Instruct" }
trainer = { prompts_per_step = 4, samples_per_prompt = 2 }
defaults = { tasks = 32, steps = 4 }
qualification = { tasks = 2, steps = 1 }
"""


def test_the_larger_model_teaches_the_smaller(start_stack):
    _, comparison = launched(start_stack().api, TAUGHT)
    warm, distilled = comparison["teachers"]
    assert (comparison["trust"], warm["tasks"], distilled["tasks"]) == ("verified", 16, 16)
    assert 0 < warm["rollouts"]["kept"] <= warm["rollouts"]["tried"] <= 32


def test_a_run_that_stops_at_its_limit_does_not_buy_a_reply_again(live, browse_stack):
    stack, server = live
    page = browse_stack(stack, f"/recipes/new/?task_set={stack.api.rows('task-sets/')[0]['id']}")
    page.get_by_label("An operator's folder").check()
    page.get_by_role("textbox", name="Tokens in a reply").first.fill("8")
    page.get_by_label("Brevity is the aim").check()
    page.get_by_label("A teacher's passed attempts").check()
    page.get_by_label("Teacher", exact=True).fill("endpoint:big")
    page.get_by_label("Most examples").fill("32")
    page.get_by_label("Distil a local teacher").check()
    page.get_by_label("Teacher to distil").fill("folder:tiny")
    assert_accessible(page)
    screenshot(page, "teacher-builder")
    page.get_by_role("button", name="Save and qualify").click()
    expect(page.get_by_role("button", name="Launch")).to_be_visible()
    stack.api.comparison(qualification := stack.api.rows("runs/")[0], PATIENCE)
    assert stack.api.read("recipes/sums/")["unavailable_reason"] is None, stack.api.log(qualification)

    server.requests.clear()
    first = stack.api.launch(recipe="sums", settings={"tasks": 8, "steps": 2}, spending_limit="0.9")
    first = stack.api.wait(first, lambda now: now["concluded_at"], PATIENCE)
    assert (first["status"], first["reason"]) == ("stopped", "spending_limit") and 0 < len(server.requests) < 32
    second = stack.api.post(f"runs/{first['id']}/resume/", json={"spending_limit": "5"}).json()
    comparison = stack.api.comparison(second, PATIENCE)
    assert comparison["trust"] == "verified", stack.api.log(second)
    assert len(server.requests) == len({str(each["messages"]) for each in server.requests}) == 32
    assert token_cost(stack, first) + token_cost(stack, stack.api.run(second)) == Decimal("0.64")
    assert comparison["teachers"][0]["rollouts"]["cost"] == 0.64
    assert "endpoint:big: 32 attempts, 0 errors, 32 kept" in stack.heldout("show", second["id"]).stdout
    page.goto(f"/runs/{second['id']}/comparison/")
    assert_accessible(page)
    screenshot(page, "teachers")
    page.emulate_media(color_scheme="dark")
    screenshot(page, "teachers-dark")
