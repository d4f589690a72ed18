import pytest
from playwright.sync_api import expect

from runs.models import Run
from teams.actions.credentials import create_token
from tests.support.browser import assert_accessible, screenshot


@pytest.mark.slow
def test_the_browsable_docs_launch_their_own_example_under_the_content_policy(browse, member):
    page = browse(None, "/api/v1/docs/", dark=True)
    # Axe takes long over a hundred routes, and they all look alike.
    page.get_by_placeholder("Filter by tag").fill("runs")
    page.locator("button.authorize").click()
    page.locator(".modal-ux input").fill(create_token(member, "docs")[1])
    page.locator(".modal-ux button.authorize").click()
    page.locator(".modal-ux .btn-done").click()

    launch = page.locator("#operations-runs-runs_create")
    launch.locator(".opblock-summary-control").click()
    launch.locator(".examples-select select").select_option(label="An external run")
    launch.get_by_role("button", name="Try it out").click()
    launch.get_by_role("button", name="Execute").click()
    expect(launch.locator(".live-responses-table")).to_contain_text('"kind": "external"')
    assert Run.objects.get().created_by == member.user
    screenshot(page, "api-docs")
    assert_accessible(page)
