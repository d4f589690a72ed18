import json
import re

import pytest
from playwright.sync_api import expect

from recipes.models import Draft
from runs.models import Run
from tests.support.browser import assert_accessible
from tests.support.runs import make_worker


@pytest.mark.slow
def test_find_save_draft_review_and_open_a_custom_workload(browse, member, tmp_path):
    make_worker()
    page = browse(member, "/catalog/")
    page.keyboard.press("/")
    page.keyboard.type("wordle")
    expect(page).to_have_url(re.compile(r"\?q=wordle$"))
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.get_by_role("checkbox", name="TextArena").check()
    expect(page).to_have_url(re.compile("project=textarena"))
    expect(page.locator("#results li")).to_have_count(1)
    expect(page.get_by_role("checkbox", name="TextArena")).to_be_focused()
    page.get_by_role("button", name="Save Wordle").click()
    expect(page.get_by_role("button", name="Save Wordle")).to_have_attribute("aria-pressed", "true")
    assert_accessible(page)

    page.get_by_role("link", name="Wordle").click()
    expect(page.get_by_text("Install the textarena extra")).to_be_visible()
    assert_accessible(page)
    page.get_by_role("button", name="Plan a draft").click()
    page.wait_for_url("**/drafts/*/")
    page.get_by_label("Model label").fill("my-model")
    expect(page.locator("[name=version]")).to_have_value("2")
    assert Draft.objects.get().model_label == "my-model"
    assert_accessible(page)
    page.get_by_label("Task target").fill("1,000")
    page.get_by_label("Planned spending limit").fill(" $7.20 ")
    page.keyboard.press("Enter")

    expect(page.locator(".preview-figures")).to_contain_text("2h")
    assert_accessible(page)
    page.get_by_role("link", name="Open custom workload").click()
    page.wait_for_url("**/new/?draft=*")
    page.get_by_role("textbox", name="Command", exact=True).fill("python play.py")
    expect(page.locator("#api-call")).to_contain_text("play.py")
    (tmp_path / "words.txt").write_text("crane")
    for _ in range(2):
        page.get_by_role("button", name="Add an input").click()
    page.locator("[name=inputs-0-name]").fill("unwanted")
    page.locator("[name=inputs-1-file]").set_input_files(tmp_path / "words.txt")
    page.get_by_role("button", name="Remove this input").first.click()
    assert_accessible(page)
    page.get_by_role("button", name="Launch").dblclick()

    page.wait_for_url("**/runs/*/")
    run = Run.objects.get()
    assert (run.environment_label, run.model_label, run.task_target) == ("Wordle", "my-model", 1000)
    assert (str(run.spending_limit), [each.name for each in run.specification.inputs]) == ("7.200000", ["words"])


def test_two_tabs_do_not_overwrite_each_other_unasked(browse, api, member):
    url = f"/drafts/{api(member).post('/api/v1/drafts/', {}).json()['id']}/"
    first, second = browse(member, url), browse(member, url)
    first.get_by_label("Model label").fill("first")
    expect(first.locator("[name=version]")).to_have_value("2")
    second.get_by_label("Model label").fill("second")
    expect(second.get_by_text("changed somewhere else")).to_be_visible()
    assert Draft.objects.get().model_label == "first"
    assert_accessible(second)

    second.get_by_role("button", name="Keep this tab's version").click()
    expect(second.get_by_text("All changes saved")).to_be_visible()
    first.get_by_label("Task target").fill("5")
    first.get_by_role("link", name="Load the saved version").click()
    expect(first.get_by_label("Model label")).to_have_value("second")


def test_export_holds_the_last_edit_or_says_why_it_cannot(browse, api, member):
    page = browse(member, f"/drafts/{api(member).post('/api/v1/drafts/', {}).json()['id']}/")
    page.get_by_label("Model label").fill("typed just now")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export").click()
    assert json.loads(download.value.path().read_text())["model_label"] == "typed just now"
    page.get_by_label("Task target").fill("many")
    page.get_by_role("link", name="Export").click()
    expect(page.get_by_text("Not exported")).to_be_visible()
