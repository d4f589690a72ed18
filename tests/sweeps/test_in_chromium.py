from playwright.sync_api import expect

from tests.evidence.builders import make_available
from tests.support.browser import assert_accessible, screenshot
from tests.support.runs import finish, start
from tests.sweeps.test_sweeps import Sweep


def test_the_page_follows_a_sweep_to_its_verdict(browse, api, member):
    make_available(member)
    sweep = Sweep(api(member))
    page = browse(member, f"/sweeps/{sweep.id}/")
    expect(page.locator("#verdict")).to_contain_text("no run of this sweep sees a held-out task")
    sweep.score_baseline()
    sweep.score(0, 9)
    sweep.score(1, 15)
    finish(start(sweep.run(2)), "failed", "The GPU ran out of memory.")
    sweep.score("winner", 22)
    expect(page.locator("#verdict")).to_contain_text("Improved")
    expect(page.get_by_role("row").filter(has_text="Winner")).to_contain_text("0.0003")
    expect(page.locator(".chart canvas")).to_be_visible()
    assert_accessible(page)
    screenshot(page, "sweep")
