import pytest
from playwright.sync_api import expect

from tests.evidence.builders import launch_with_controls, managed_launch, paired, reported_run
from tests.evidence.test_mixes import DOWN, UP, mixed
from tests.support.browser import assert_accessible, screenshot
from tests.support.runs import completion


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def test_from_a_comparison_to_its_report_its_control_and_an_import(browse, owner):
    run, *_ = [job.deliver() for job in launch_with_controls(owner)]
    page = browse(owner, f"/runs/{run.id}/")
    screenshot(page, "evidence-summary")
    page.get_by_role("link", name="See the evidence").click()
    expect(page.get_by_label("Verdict")).to_contain_text("from 20.0% to 80.0% on 40 held-out tasks")
    expect(page.get_by_text("The interval covers one checkpoint")).to_be_visible()
    assert_accessible(page)
    screenshot(page, "comparison")
    page.get_by_role("link", name="Regressed").click()
    expect(page.locator("#changes tbody tr")).to_have_count(4)
    expect(page.locator("#changes .reply").last).to_have_text("-2")

    page.get_by_role("button", name="Create a link").click()
    report = browse(None, "/" + page.locator("#share code").inner_text().split("/", 3)[3])
    expect(report.get_by_role("heading", name="Improved")).to_be_visible()
    screenshot(report, "report")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the bundle").click()

    page.get_by_role("link", name="Compare the two").click()
    expect(page.locator(".chart canvas")).to_have_count(2)
    expect(page.get_by_role("cell", name="settings.random_rewards")).to_be_visible()
    assert_accessible(page)
    screenshot(page, "compare")

    page.goto("/import/")
    screenshot(page, "import")
    page.get_by_label("Bundle").set_input_files(download.value.path())
    page.get_by_role("button", name="Verify and import").click()
    page.get_by_role("button", name="Reproduce").click()
    screenshot(page, "imported")
    page.get_by_role("dialog").get_by_label("Spending limit").fill("2")
    page.get_by_role("button", name="Launch").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Reproduction of")


@pytest.mark.slow
def test_on_a_phone(browse, owner):
    run, other, *_ = [job.deliver() for job in launch_with_controls(owner)]
    paths = {
        "comparison": f"/runs/{run.id}/comparison/",
        "compare": f"/compare/?a={run.id}&b={other.id}",
        "compare-empty": "/compare/",
        "comparison-queued": f"/runs/{managed_launch(owner).id}/comparison/",
        "comparison-unavailable": f"/runs/{reported_run(owner, paired(fixed=1)[:1]).id}/comparison/",
        "report": f"/runs/{run.id}/report/",
    }
    page = browse(owner, "/import/", width=390, dark=True)
    for name, path in paths.items():
        page.goto(path)
        assert_fits(page)
        screenshot(page, f"{name}-phone")


@pytest.mark.parametrize("action", ["check", "share", "revoke", "reproduce"])
def test_a_viewer_reads_and_changes_nothing(web, owner, viewer, action):
    address = f"/runs/{reported_run(owner, paired(fixed=9)).id}/comparison/"
    assert f"{address}{action}/" not in web(viewer).get(address).text
    assert web(viewer).post(f"{address}{action}/").status_code == 403


def test_the_tasks_that_changed_are_listed_without_their_shared_opening(web, owner):
    events = [each | {"input": "Be careful. " * 50 + f"Solve {each['task_id']}."} for each in paired(fixed=9)]
    page = web(owner).get(f"/runs/{reported_run(owner, events).id}/comparison/").text
    assert (page.count("…Solve "), page.count("careful")) == (9, 0)


def test_a_mix_shows_each_verdict_and_validation_its_curve(browse, owner):
    passed = {10: 6, 20: 15, 30: 11}
    curve = [
        completion("validation", f"val-{task}", "passed" if task < count else "failed", step=step)
        for step, count in passed.items()
        for task in range(20)
    ]
    run = reported_run(owner, [*mixed(maths=UP, instructions=DOWN), *curve])
    page = browse(owner, f"/runs/{run.id}/")
    expect(page.get_by_role("figure").filter(has_text="Validation pass rate")).to_contain_text("55.0%")
    expect(page.get_by_role("row", name="instructions")).to_contain_text("Regressed")
    screenshot(page, "mix-overview")
    page.get_by_role("link", name="See the evidence").click()
    expect(page.get_by_label("Verdict", exact=True)).to_contain_text("The environment instructions regressed")
    assert_accessible(page)
    screenshot(page, "mix-comparison")
    page.get_by_role("link", name="instructions").click()
    expect(page.get_by_role("row").filter(has_text="maths")).to_have_count(0)
