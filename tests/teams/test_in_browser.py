import pytest
from playwright.sync_api import expect

from runs.actions.webhooks.delivery import deliver_webhooks
from runs.actions.webhooks.manage import create_webhook, send_test
from teams.actions.credentials import create_token
from teams.actions.members import invite
from teams.actions.secrets import set_secret
from teams.actions.teams import create_team
from teams.models import Role
from tests.support.browser import assert_accessible, screenshot
from tests.support.runs import finish, make_worker, queued_run, start
from tests.teams.conftest import PASSWORD

PAGES = ["team", "team/settings", "team/secrets", "team/webhooks", "team/audit", "account", "account/password"]


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def look(page, name):
    page.wait_for_load_state()
    screenshot(page, name)
    assert_accessible(page)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"{name} is wider than the screen"


def test_invite_a_viewer(browse, open_page, owner):
    make_worker()
    run = start(queued_run(owner, name="Night run"))
    host = browse(owner, f"/runs/{run.id}/")
    expect(host.get_by_role("button", name="Stop", exact=True)).to_be_visible()
    host.get_by_role("link", name="Team", exact=True).click()
    host.get_by_label("Role", exact=True).select_option("viewer")
    host.get_by_label("Note").fill("For the reviewer")
    press(host, "Create invitation link")
    link = host.get_by_role("status").locator("code").inner_text()
    look(host, "invited")

    guest = open_page(link)
    look(guest, "invitation")
    guest.get_by_label("Username").fill("reviewer")
    guest.get_by_label("New password").fill(PASSWORD)
    guest.get_by_label("Repeat the password").fill(PASSWORD)
    press(guest, "Create account and join")
    expect(guest.get_by_text("You have joined lab, with the viewer role.")).to_be_visible()
    guest.get_by_role("link", name="Night run").first.click()
    expect(guest.get_by_role("heading", name="Night run")).to_be_visible()
    expect(guest.get_by_role("button", name="Stop", exact=True)).to_have_count(0)
    expect(guest.get_by_role("link", name="New run")).to_have_count(0)
    guest.get_by_role("link", name="Team", exact=True).click()
    expect(guest.get_by_text("An owner can invite people")).to_be_visible()
    look(guest, "team-as-viewer")

    guest.get_by_label("account and teams").click()
    press(guest, "Sign out")
    expect(guest.get_by_role("heading", name="Sign in")).to_be_visible()
    look(guest, "sign-in")
    guest.get_by_label("Username").fill("reviewer")
    guest.get_by_label("Password").fill(PASSWORD)
    press(guest, "Sign in")
    expect(guest.get_by_role("link", name="Runs", exact=True)).to_be_visible()

    host.get_by_role("link", name="Audit log").click()
    host.get_by_label("Search the audit log").fill("join")
    expect(host.locator("tbody tr")).to_have_count(1)
    expect(host.locator("tbody tr")).to_contain_text("reviewer")
    host.get_by_role("link", name="Members").click()
    host.once("dialog", lambda question: question.accept())
    press(host, "Remove reviewer")
    expect(host.get_by_text("reviewer is no longer in lab.")).to_be_visible()
    guest.reload()
    expect(guest.get_by_role("heading", name="You are not in a team")).to_be_visible()
    look(guest, "no-team")


@pytest.mark.slow
def test_every_page_is_accessible_and_fits_a_phone(browse, owner, member, viewer, receiver):
    make_worker()
    invite(owner, Role.VIEWER, "For the reviewer")
    set_secret(member, "WANDB_API_KEY", "long enough")
    create_token(member, "Cluster login node")
    create_team(owner, "side project")
    webhook, _ = create_webhook(owner, receiver.url, "Training alerts")
    send_test(owner, webhook.id)
    finish(start(queued_run(member, name="Night run")))
    receiver.status = 503
    deliver_webhooks()
    page = browse(owner, "/team/", width=390, dark=True)
    for path in [*PAGES, "account/teams", f"team/webhooks/{webhook.id}"]:
        page.goto(f"/{path}/")
        look(page, "-".join(part[:8] for part in path.split("/")))


def test_empty_pages_say_what_belongs_there(browse, owner):
    page = browse(owner, "/team/")
    owner.team.audit_entries.all().delete()
    for path in ("team/secrets", "team/webhooks", "team/audit", "account"):
        page.goto(f"/{path}/")
        expect(page.locator(".empty")).to_contain_text("yet")
        look(page, f"empty-{path.replace('/', '-')}")
