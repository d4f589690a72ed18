"""From an untidy spreadsheet to a verified comparison and a chat, in Chromium, with a real worker and a tiny model."""

import re
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from tests.building.own import SUMS, save_tiny_model
from tests.journeys.test_recipe import HALF_THE_CORES, PATIENCE, run_id
from tests.support.browser import assert_accessible, screenshot
from tests.support.jobs import processes_of
from tests.support.untidy import untidy_workbook

pytestmark = pytest.mark.timeout(2 * PATIENCE)
TASKS = 8


def upload(page, path):
    page.get_by_role("link", name="Recipes", exact=True).click()
    page.get_by_role("link", name="Build a recipe").click()
    page.get_by_role("link", name="Upload your own").click()
    page.get_by_label("Files", exact=True).set_input_files(path)
    page.get_by_role("button", name="Upload and preview").click()
    page.get_by_role("button", name=f"Import {len(SUMS)} tasks").click()


def build(page):
    page.get_by_role("link", name="Build a recipe").click()
    expect(page.get_by_role("group", name="Check 1").get_by_label("Absolute tolerance")).to_be_visible()
    page.get_by_label("An operator's folder").check()
    page.get_by_role("textbox", name="Tokens in a reply").fill("4")
    page.get_by_label("Brevity is the aim").check()
    shaping = page.get_by_role("group", name="Check 2")
    shaping.get_by_label("Check", exact=True).select_option("format")
    shaping.get_by_label("Role").select_option("shaping")
    shaping.get_by_label("Weight").fill("0.2")
    shaping.get_by_label("Most characters").fill("2")
    assert_accessible(page)
    screenshot(page, "builder")
    page.get_by_role("button", name="Save and qualify").click()
    page.wait_for_url(re.compile("/recipes/sums(@|%40)1/"))


def launch(page):
    page.get_by_label("Held-out tasks").fill(str(TASKS))
    page.get_by_label("Training steps").fill("2")
    screenshot(page, "team-recipe")
    page.get_by_role("button", name="Launch").click()
    return run_id(page)


def chat(page, api):
    page.get_by_role("link", name="Chat", exact=True).click()
    screenshot(page, "chat-new")
    page.get_by_label("Message").fill("<b>1+2=</b>")
    page.get_by_label("Spending limit").fill("2")
    page.get_by_label("Ends when idle for").fill("1h")
    page.get_by_role("button", name="Start a chat and send").click()
    expect(page.locator("#turns .asked")).to_contain_text("<b>1+2=</b>")
    # What is typed outlasts the arrival of the replies.
    page.get_by_label("Message").fill("3+4=")
    expect(page.locator("#turns .side .verbatim")).to_have_count(2, timeout=PATIENCE * 1000)
    page.get_by_label("Message").press("Enter")
    expect(page.locator("#turns .side .verbatim")).to_have_count(4)
    assert_accessible(page)
    screenshot(page, "chat")

    page.get_by_role("button", name="End the chat").click()
    holder = api.wait(api.rows("runs/")[0], lambda run: run["concluded_at"])
    assert holder["status"] == "stopped" and 0 < Decimal(holder["cost"]) <= 2 and not processes_of(holder)
    expect(page.get_by_label("Spending limit")).to_be_visible()
    expect(page.locator("#turns .side .verbatim")).to_have_count(4)
    page.emulate_media(color_scheme="dark")
    screenshot(page, "chat-dark")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    screenshot(page, "chat-phone")


@pytest.mark.slow
def test_upload_build_qualify_launch_compare_and_chat(start_stack, browse_stack, tmp_path):
    stack = start_stack(*HALF_THE_CORES, env={"HELDOUT_INPUT_FOLDERS": f"tiny={save_tiny_model(tmp_path / 'tiny')}"})
    page = browse_stack(stack)
    (tmp_path / "Sums.xlsx").write_bytes(untidy_workbook(SUMS))
    upload(page, tmp_path / "Sums.xlsx")
    build(page)
    run = launch(page)

    comparison = stack.api.comparison(run, PATIENCE)
    assert (comparison["trust"], comparison["pairs"]) == ("verified", TASKS), stack.api.run(run)["reason"]
    expect(page.locator("#verdict")).to_contain_text("Verified")
    expect(page.locator("#verdict")).to_contain_text(f"on {TASKS} held-out tasks")
    chat(page, stack.api)
