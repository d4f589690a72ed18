"""From a spreadsheet with no answers to a judged verdict in Chromium, and on to a rival, a limit and a resume."""

import re

import pytest
from openpyxl import Workbook
from playwright.sync_api import expect

from tests.building.own import SUMS
from tests.endpoints import test_live
from tests.endpoints.test_live import solve, token_cost
from tests.journeys.test_recipe import PATIENCE, run_id
from tests.support.browser import assert_accessible, screenshot

pytestmark = pytest.mark.timeout(2 * PATIENCE)
live = test_live.live
TASKS = 8


def test_from_a_spreadsheet_with_no_answers_to_a_judged_verdict(live, browse_stack, tmp_path):
    stack, server = live
    book = Workbook()
    for row in [("Question",), *((f"{question}?",) for question, _ in SUMS)]:
        book.active.append(row)
    book.save(tmp_path / "Tickets.xlsx")
    page = browse_stack(stack, "/team/endpoints/")
    labels = ("Name", "URL", "Model", "API key", "Input price", "Output price")
    for label, value in zip(labels, server.endpoint("judge", input_price="2", output_price="8").values(), strict=True):
        page.get_by_label(re.compile(f"^{label}")).fill(value)
    page.get_by_role("button", name="Add endpoint").click()
    expect(page.get_by_role("rowheader", name="endpoint:judge")).to_be_visible()
    assert_accessible(page)
    screenshot(page, "endpoints")
    assert stack.api.post("endpoints/", json=server.endpoint("other", input_price=0, output_price=0)).ok

    page.get_by_role("link", name="Recipes", exact=True).click()
    page.get_by_role("link", name="Build a recipe").click()
    page.get_by_role("link", name="Upload your own").click()
    page.get_by_label("Files", exact=True).set_input_files(tmp_path / "Tickets.xlsx")
    page.get_by_role("button", name="Upload and preview").click()
    screenshot(page, "no-answers")
    page.get_by_role("button", name=f"Import {len(SUMS)} tasks").click()
    page.get_by_role("link", name="Build a recipe").click()
    page.get_by_label("An operator's folder").check()
    page.get_by_role("textbox", name="Tokens in a reply").first.fill("16")
    page.get_by_label("Brevity is the aim").check()
    part = page.get_by_role("group", name="Check 1")
    expect(part.get_by_label("Check", exact=True)).to_have_value("judge")
    part.get_by_label("Judge", exact=True).fill("endpoint:judge")
    part.get_by_label("Judge of held-out tasks").fill("endpoint:other")
    part.get_by_label("Criteria").fill("3: Gives a number\nIs brief")
    part.get_by_label("Passes from a score of").fill("0.75")
    page.get_by_text("Try the grader on replies").click()
    page.locator("#replies").fill('{"prompt": "1+1=?", "reply": "2 or so", "outcome": "failed"}')
    page.get_by_role("button", name="Grade the replies").click()
    expect(page.locator("#grader-check")).to_contain_text("Not met (weight 1): Is brief", timeout=PATIENCE * 1000)
    assert_accessible(page)
    screenshot(page, "judge-builder")
    page.get_by_role("button", name="Save and qualify").click()
    page.get_by_label("Held-out tasks").fill(str(TASKS))
    page.get_by_label("Training steps").fill("2")
    page.get_by_role("button", name="Launch").click()
    run = run_id(page)

    comparison = stack.api.comparison(run, PATIENCE)
    assert (comparison["trust"], comparison["pairs"]) == ("verified", TASKS), stack.api.log(run)
    assert comparison["judges"] == ["endpoint:other"]
    expect(page.locator("#verdict")).to_contain_text("rests on a model's judgement")
    judged = [each for each in stack.api.rows(f"runs/{run}/attempts/") if "The judge" in each["grading"]["reason"]]
    assert {(each["phase"] == "training", each["grading"]["reason"].split()[2]) for each in judged} == {
        (True, "endpoint:judge"),
        (False, "endpoint:other"),
    }
    assert token_cost(stack, stack.api.run(run)) > 0
    screenshot(page, "judged-run")
    page.goto(f"/runs/{run}/attempts/{judged[0]['seq']}/")
    expect(page.get_by_text("I read <b>")).to_be_visible()
    page.goto("/recipes/tickets/")
    expect(page.get_by_text("The judge fails replies that tell it what to say")).to_be_attached()

    page.get_by_role("button", name="Try it").click()
    page.get_by_label("Your reply").fill("12")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_text("The judge endpoint:judge gave 1")).to_be_visible(timeout=PATIENCE * 1000)

    page.goto(f"/evaluate/?run={run}&path=adapter")
    page.get_by_label("Base model").fill("endpoint:big")
    page.get_by_label("Tasks and grader", exact=True).select_option("tickets@1")
    page.get_by_label("Held-out tasks").fill(str(TASKS))
    page.get_by_label("Spending limit").fill("5")
    page.get_by_role("button", name="Evaluate").click()
    rival = stack.api.comparison(run := run_id(page), PATIENCE)
    assert (rival["trust"], rival["baseline_score"]) == ("verified", 1), stack.api.log(run)
    assert [(side["served"], side["cost"] > 0) for side in rival["sides"]] == [("big-model", True), (None, True)]
    page.goto(f"/runs/{run}/comparison/")
    assert_accessible(page)
    screenshot(page, "rival")
    page.emulate_media(color_scheme="dark")
    screenshot(page, "rival-dark")
    stop_at_the_limit_and_resume(stack, server)


def stop_at_the_limit_and_resume(stack, server):
    server.answer = lambda body: (200, solve(body)[1] | {"usage": None})
    first = stack.api.launch(recipe="tickets", settings={"tasks": TASKS, "steps": 12}, spending_limit="1.5")
    first = stack.api.wait(first, lambda now: now["concluded_at"], PATIENCE)
    assert (first["status"], first["reason"]) == ("stopped", "spending_limit") and token_cost(stack, first) > 1
    server.answer = solve
    second = stack.api.post(f"runs/{first['id']}/resume/", json={}).json()
    assert stack.api.comparison(second, PATIENCE)["trust"] == "verified"
    assert "Baseline: taken over" in stack.api.log(second) and 0 < token_cost(stack, stack.api.run(second)) < 1
    assert not [each for each in stack.api.rows(f"runs/{first['id']}/attempts/") if each["outcome"] == "error"]
