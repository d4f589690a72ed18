"""A form is carried out once, and never overwrites a newer change."""

import re

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from playwright.sync_api import expect

from console import submissions
from console.services.access import sign_in_link
from console.web import access
from recipes.models import Draft
from runs.models.webhook import Webhook
from teams.actions.secrets import reveal, set_secret
from teams.models import Invitation, Submission, Token
from tests.plans.forms import fields_of, text_of
from tests.support.browser import assert_accessible, screenshot
from tests.support.runs import external_run, make_worker, queued_run
from tests.teams.test_members import at_once

TOKEN = re.compile(r"hld_[\w-]{40,}")


@pytest.fixture
def creating(receiver):
    """The page and the API route that create each model, with what they need."""
    return {
        Token: ("/account/", "tokens/", {"name": "laptop"}),
        Invitation: ("/team/", "invitations/", {"role": "viewer"}),
        Webhook: ("/team/webhooks/", "webhooks/", {"url": receiver.url}),
        Draft: ("/drafts/", "drafts/", {}),
    }


def test_a_repeated_form_creates_nothing_and_a_new_one_does(web, owner, creating):
    browser = web(owner)
    for model, (page, _, typed) in creating.items():
        form = fields_of(browser.get(page)) | typed
        first, again = browser.post(page, form), browser.post(page, form)
        assert first.status_code < 400 and model.objects.count() == 1
        assert (again.text, again.get("Location")) == (first.text, first.get("Location"))
        browser.post(page, fields_of(browser.get(page)) | typed)
        assert model.objects.count() == 2


def test_a_repeated_api_call_creates_nothing_and_a_new_key_does(api, owner, creating):
    caller = api(owner)
    for model, (_, route, body) in creating.items():
        before = model.objects.count()
        first, again, other = (caller.post(f"/api/v1/{route}", body, headers={"Idempotency-Key": key}) for key in "aab")
        assert (again.status_code, again.json()) == (201, first.json())
        assert other.json()["id"] != first.json()["id"] and model.objects.count() == before + 2


def test_a_late_reload_neither_makes_a_token_nor_shows_the_first(web, owner, monkeypatch):
    browser = web(owner)
    form = fields_of(browser.get("/account/")) | {"name": "laptop"}
    key = TOKEN.search(browser.post("/account/", form).text)[0]
    assert key.encode() not in bytes(Submission.objects.get().page)
    monkeypatch.setattr(access, "REPEAT_PAGE_SECONDS", -1)
    late = browser.post("/account/", form, follow=True)
    assert "had already been sent" in late.text and key not in late.text and Token.objects.count() == 1


def test_posts_that_arrive_together_create_one(transactional_db, web, owner):
    browsers = [web(owner) for _ in range(4)]
    form = fields_of(browsers[0].get("/drafts/"))
    assert at_once(*(lambda each=each: each.post("/drafts/", form) for each in browsers)) == [302] * 4
    assert Draft.objects.count() == 1


def test_a_form_whose_first_post_was_never_answered_is_not_carried_out_again(web, owner, monkeypatch):
    browser = web(owner)
    form = fields_of(browser.get("/drafts/"))
    browser.post("/drafts/", form)
    Submission.objects.update(location=None)
    monkeypatch.setattr(submissions, "WAIT_SECONDS", 0.1)
    assert browser.post("/drafts/", form).status_code == 409 and Draft.objects.count() == 1


def test_a_refused_form_can_be_sent_again(web, owner, outsider):
    browser = web(owner)
    form = fields_of(browser.get("/account/teams/")) | {"name": "elsewhere"}
    assert browser.post("/account/teams/", form).status_code == 400
    outsider.team.delete()
    assert browser.post("/account/teams/", form).url == "/team/"


def test_another_file_in_the_same_form_is_no_repeat(web, api, owner):
    browser, caller = web(owner), api(owner)
    exported = caller.get(f"/api/v1/drafts/{caller.post('/api/v1/drafts/', {'name': 'AAA'}).json()['id']}/export/")
    form, content = fields_of(browser.get("/drafts/")), exported.getvalue()
    for name in (b"BBB", b"BBB", b"CCC"):
        browser.post("/drafts/import/", form | {"file": SimpleUploadedFile("d.json", content.replace(b"AAA", name))})
    assert sorted(Draft.objects.values_list("name", flat=True)) == ["AAA", "BBB", "CCC"]


def test_double_clicks_and_reloads_in_chromium(browse, open_page, owner):
    page = browse(None, "/sign-in/")
    page.goto(sign_in_link(owner, "/account/"))
    screenshot(page, "sign-in-link")
    assert_accessible(page)
    page.get_by_role("button", name="Sign in as owner").dblclick(delay=30)
    page.get_by_label("Name").fill("laptop")
    page.get_by_role("button", name="Create token").dblclick(delay=30)
    expect(page.locator("#shown-once")).to_contain_text(TOKEN)
    screenshot(page, "token-made")
    page.reload()
    expect(page.locator("#shown-once")).to_have_count(0)
    assert Token.objects.count() == 1

    page.goto("/drafts/")
    page.get_by_role("button", name="New draft").dblclick(delay=30)
    page.wait_for_url("**/drafts/*/")
    assert Draft.objects.count() == 1
    page.go_back()
    page.get_by_role("button", name="New draft").click()
    page.wait_for_url("**/drafts/*/")
    assert Draft.objects.count() == 2


def test_without_scripts_the_server_alone_stops_a_reload(browse, owner):
    page = browse(owner, "/team/", java_script_enabled=False)
    page.get_by_role("button", name="Create invitation link").click()
    link = page.locator("#shown-once code").inner_text()
    page.reload()
    assert (page.locator("#shown-once code").inner_text(), Invitation.objects.count()) == (link, 1)


def test_a_stale_form_keeps_the_newer_budget(web, api, owner):
    browser = web(owner)
    stale = fields_of(browser.get("/team/settings/"))
    api(owner).patch("/api/v1/team/", {"monthly_budget": "100"})
    assert browser.post("/team/settings/", stale | {"name": "renamed"}).status_code == 302
    owner.team.refresh_from_db()
    assert (owner.team.name, owner.team.monthly_budget) == ("renamed", 100)
    assert browser.post("/team/settings/", stale | {"monthly_budget": "$100"}).status_code == 302
    assert browser.post("/team/settings/", stale | {"monthly_budget": "900"}).status_code == 409
    owner.team.refresh_from_db()
    assert (owner.team.name, owner.team.monthly_budget) == ("renamed", 100)


def test_two_changes_to_one_field_are_both_shown_and_saving_again_chooses(web, api, member):
    run, browser, caller = external_run(member, notes="One.\nTwo."), web(member), api(member)
    page, route = f"/runs/{run.id}/edit/", f"/api/v1/runs/{run.id}/"
    stale = fields_of(browser.get(page))
    caller.patch(route, {"notes": "<b>Theirs</b>", "tags": ["a,b"]})
    browser.post(page, stale | {"name": "Renamed"})
    run.refresh_from_db()
    assert (run.name, run.tags, run.notes) == ("Renamed", ["a,b"], "<b>Theirs</b>")

    refused = browser.post(page, stale | {"notes": "Mine"})
    assert refused.status_code == 409 and "changed this to “<b>Theirs</b>”" in text_of(refused)
    assert (fields_of(refused)["notes"], fields_of(refused)["name"]) == ("Mine", "Renamed")
    assert caller.get(route).json()["notes"] == "<b>Theirs</b>"
    assert browser.post(page, fields_of(refused)).status_code == 302
    run.refresh_from_db()
    assert (run.name, run.tags, run.notes) == ("Renamed", ["a,b"], "Mine")


def test_of_two_edits_that_arrive_together_one_is_saved(transactional_db, web, owner):
    first, second = web(owner), web(owner)
    form = fields_of(first.get("/team/settings/"))
    posts = (
        lambda: first.post("/team/settings/", form | {"monthly_budget": "1"}),
        lambda: second.post("/team/settings/", form | {"monthly_budget": "2"}),
    )
    assert at_once(*posts) == [302, 409]


def test_a_stale_form_raises_only_the_limit_that_was_typed(web, api, member):
    make_worker()
    run, browser = queued_run(member, time_limit=600), web(member)
    stale = fields_of(browser.get(page := f"/runs/{run.id}/limits/"))
    api(member).post(f"/api/v1/runs/{run.id}/limits/", {"spending_limit": "2"})
    assert browser.post(page, stale | {"spending_limit": "3"}).status_code == 409
    assert browser.post(page, stale | {"time_limit": "1h"}).status_code == 302
    run.refresh_from_db()
    assert (run.spending_limit, run.time_limit) == (2, 3600)


@pytest.mark.parametrize(("chosen", "said"), [("member", "now has the viewer role"), ("owner", "changed this to")])
def test_a_stale_form_does_not_undo_a_demotion(web, api, owner, member, chosen, said):
    browser = web(owner)
    stale = {"shown": fields_of(browser.get("/team/"))["shown"][1], "role": chosen}
    api(owner).patch(f"/api/v1/members/{member.id}/", {"role": "viewer"})
    answer = browser.post(f"/team/members/{member.id}/role/", stale, headers={"Referer": "/team/"}, follow=True)
    member.refresh_from_db()
    assert member.role == "viewer" and said in answer.text


def test_a_stale_form_neither_replaces_nor_deletes_a_newer_secret(web, member):
    browser = web(member)
    stale = fields_of(browser.get("/team/secrets/"))
    set_secret(member, "KEY", "their value")
    assert browser.post("/team/secrets/", stale | {"name": "OTHER", "value": "unrelated"}).status_code == 302
    assert browser.post("/team/secrets/KEY/delete/", stale).status_code == 409
    refused = browser.post("/team/secrets/", stale | {"name": "KEY", "value": "my own value"})
    assert refused.status_code == 409 and reveal(member.team, ["KEY"]) == {"KEY": "their value"}
    assert browser.post("/team/secrets/", fields_of(refused)).status_code == 302
    assert reveal(member.team, ["KEY"]) == {"KEY": "my own value"}


def test_a_conflict_in_chromium(browse, api, member):
    run = external_run(member, notes="Seed 0.\nSeed 1.")
    page = browse(member, f"/runs/{run.id}/edit/")
    api(member).patch(f"/api/v1/runs/{run.id}/", {"notes": "Seed 0.\nSeed 1 diverged at step 40."})
    page.get_by_label("Notes").fill("Seed 0 looks fine.")
    page.get_by_role("button", name="Save").click()
    expect(page.locator(".errors")).to_contain_text("diverged at step 40")
    expect(page.get_by_label("Notes")).to_have_value("Seed 0 looks fine.")
    screenshot(page, "stale-notes")
    assert_accessible(page)
    assert all("409" in error for error in page.errors)
    page.errors.clear()
