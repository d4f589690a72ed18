import re
from io import BytesIO

import pytest
from django.urls import reverse
from playwright.sync_api import expect

from runs.actions.ingest import ingest
from runs.actions.outputs import store_output
from runs.actions.storage import append_log
from runs.protocol.vocabulary import Status
from tests.pages.reading import address, report_steps
from tests.support.browser import assert_accessible, screenshot
from tests.support.runs import completion, finish, queued_run, start


@pytest.fixture
def run(transactional_db, owner):
    return start(queued_run(owner, name="first", notes="A note to select.", tags=["sweep"], outputs=["*"]))


def test_an_update_keeps_focus_scroll_and_selection_and_stops_with_the_run(browse, owner, run):
    report_steps(run, range(3), entropy=1)
    page = browse(owner, address("run", run), height=400)
    page.get_by_role("link", name="Raise limits").focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#notes .verbatim')); scrollTo(0, 200)")
    state = "[document.activeElement.textContent, String(getSelection()), scrollY]"
    before = page.evaluate(state)
    report_steps(run, range(3, 5), entropy=2)
    expect(page.locator("#phase-training")).to_contain_text("5 of 10 graded")
    assert page.evaluate(state) == before == ["Raise limits", "A note to select.", 200]
    expect(page.locator(".plot canvas")).to_have_count(2)

    page.on("dialog", lambda question: question.accept())
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#status")).to_have_text("Stopping")
    finish(run, Status.STOPPED, "user")
    expect(page.locator("#status")).to_have_text("Stopped")
    expect(page.locator("[data-live]")).to_have_count(0)


def test_counters_and_the_log_s_end_arrive_without_the_whole_page(browse, owner, run):
    report_steps(run, range(3), entropy=1)
    page = browse(owner, address("run", run))
    page.route(f"**{address('run', run)}", lambda route: route.fulfill(status=204))
    page.wait_for_event("response", lambda answer: answer.status == 204)
    page.locator("#phase-training a").first.focus()
    report_steps(run, range(3, 5), entropy=2)
    append_log(run.id, b"step 4\n")
    expect(page.locator("#phase-training")).to_contain_text("5 of 10 graded")
    expect(page.locator("#tab-attempts")).to_have_text("Attempts 10")
    expect(page.locator("#log-tail .terminal")).to_have_text("step 4")
    expect(page.locator("#phase-training a").first).to_be_focused()
    screenshot(page, "run-live")


def test_the_attempts_follow_the_run_and_keep_a_search(browse, owner, run):
    page = browse(owner, address("attempts", run))
    report_steps(run, [1, 2])
    expect(page.locator("[data-row]")).to_have_count(4)
    page.get_by_role("searchbox").fill("train/2")
    expect(page.locator("[data-row]")).to_have_count(2)
    report_steps(run, [3, 20])
    expect(page.locator("[data-row]")).to_have_count(4)
    expect(page.get_by_role("searchbox")).to_be_focused()
    owner.delete()
    page.wait_for_url(f"**{reverse('no-team')}")


def test_the_log_follows_until_the_reader_scrolls_up(browse, owner, run):
    page = browse(owner, address("run-log", run))
    append_log(run.id, b"line\n" * 200 + b"\r10%")
    expect(page.locator("#terminal div").last).to_have_text("10%")
    append_log(run.id, b"\r100%\ndone\n")
    expect(page.locator("#terminal div").last).to_have_text("done")
    expect(page.locator("#terminal div")).to_have_count(202)
    expect(page.get_by_text("done", exact=True)).to_be_in_viewport()
    page.locator("#terminal").evaluate("element => element.scrollTo(0, 0)")
    expect(page.locator("#following")).to_have_text("Paused while you read")


def test_the_runs_list_by_keyboard(browse, owner, run):
    finish(start(queued_run(owner, name="second")))
    page = browse(owner, "/runs/")
    page.get_by_label("Select second").check()
    page.get_by_role("button", name="Archive").click()
    expect(page.get_by_text("Archived 1 run.")).to_be_visible()
    page.wait_for_load_state()
    queued_run(owner, name="third")
    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")
    page.keyboard.press("/")
    page.keyboard.type("first")
    page.wait_for_url("**/runs/?q=first")
    expect(page.locator("[data-row]")).to_have_text(["first"])
    expect(page.get_by_role("searchbox")).to_be_focused()
    for key in ("Escape", "j", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url(f"**{address('run', run)}")


def test_picks_outlast_searches_and_filters_until_one_leaves_the_list(browse, owner):
    first, second, _ = (finish(start(queued_run(owner, name=name))) for name in ("first", "second", "third"))
    page = browse(owner, "/runs/")
    page.get_by_label("Select first").check()
    for text, count in (("nothing", 0), ("second", 1)):
        page.get_by_role("searchbox").fill(text)
        expect(page.locator("[data-row]")).to_have_count(count)
    page.get_by_label("Select second").check()
    screenshot(page, "picks")
    page.goto("/runs/?status=succeeded")
    expect(page.locator("tr :checked")).to_have_count(2)
    page.goto("/runs/?q=third")
    page.get_by_role("button", name="Chart").click()
    page.wait_for_url(re.compile("/charts/"))
    assert set(re.findall("run=([^&]*)", page.url)) == {str(first.id), str(second.id)}
    page.goto("/runs/")
    expect(page.locator("#picks :checked")).to_have_count(0)


@pytest.mark.parametrize("look", [{"width": 1440, "dark": False}, {"width": 390, "dark": True}], ids=["wide", "phone"])
@pytest.mark.slow(but_first=1)
def test_pages_are_accessible_and_fit_the_screen(browse, owner, run, look):
    report_steps(run, range(6), ["failed", "error"], no_contrast_share=1)
    ingest(run.id, [completion("baseline", "a" * 200, input="b" * 2000, grading={"answer": "4"}), b"{"])
    append_log(run.id, b"\x1b[31mred \x1b[33myellow\x1b[0m " + b"c" * 300)
    store_output(run.id, "d" * 200, BytesIO(b""))
    paths = {name: reverse(name) for name in ("home", "runs", "workers", "spending")}
    paths |= {name: address(name, run) for name in ("run", "attempts", "run-log", "run-outputs", "run-details")}
    page = browse(owner, **look)
    for name, path in (paths | {"attempt": address("attempt", run, 13)}).items():
        page.goto(path)
        screenshot(page, f"{name}-{look['width']}")
        assert page.evaluate("document.documentElement.scrollWidth") == look["width"], name
        assert_accessible(page)
