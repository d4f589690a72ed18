from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from axes.models import AccessAttempt
from django.db.models import F
from django.test import Client
from django.utils import timezone

from console.services.access import sign_in_link
from console.web import account
from teams.actions.teams import create_team
from teams.models import SignInLink
from tests.teams.conftest import PASSWORD

NEW = {"new_password": "quartz meadow 42", "repeat_password": "quartz meadow 42"}


def sign_in(client, username="owner", password=PASSWORD, query="", **request):
    return client.post(f"/sign-in/{query}", {"username": username, "password": password}, **request)


def is_signed_in(client):
    return client.get("/account/").status_code == 200


def test_signing_in_returns_to_the_page_that_was_asked_for(client, owner, with_password):
    with_password(owner)
    asked = client.get("/team/audit/?q=stop")
    assert client.get(asked.url).status_code == 200
    assert sign_in(client, query=f"?{urlsplit(asked.url).query}").url == "/team/audit/?q=stop"
    assert is_signed_in(client)
    client.post("/sign-out/")
    assert not is_signed_in(client)


@pytest.mark.parametrize(
    "target", ["https://elsewhere.invalid/", "//elsewhere.invalid", "/%5Celsewhere.invalid", "team"]
)
def test_signing_in_never_leads_off_the_console(client, owner, with_password, target):
    with_password(owner)
    assert sign_in(client, query=f"?next={target}").url == "/"


@pytest.mark.parametrize("username", ["owner", "nobody", "own\0er", "x" * 500])
def test_a_failed_sign_in_is_an_error_on_the_form(client, owner, with_password, username):
    with_password(owner)
    response = sign_in(client, username, "not the password")
    assert response.status_code == 400
    assert not is_signed_in(client)


def test_an_account_has_no_password_until_one_is_set(client, owner):
    assert sign_in(client, password=owner.user.password).status_code == 400


def test_five_wrong_passwords_lock_that_name_at_that_address_for_a_while(client, owner, member, with_password):
    with_password(owner), with_password(member)
    assert [sign_in(client, password="wrong guess").status_code for _ in range(5)] == [400] * 4 + [429]
    locked = sign_in(client)
    assert locked.status_code == 429 and "15m" in locked.text
    assert "wrong guess" not in str(list(AccessAttempt.objects.values()))
    assert sign_in(Client(), "member").status_code == 302
    assert sign_in(Client(), REMOTE_ADDR="127.0.0.2").status_code == 302
    assert sign_in(client).status_code == 429
    AccessAttempt.objects.update(attempt_time=F("attempt_time") - timedelta(minutes=16))
    assert sign_in(client).status_code == 302


def guess(times, **request):
    """`{}` in the forwarded header is the number of the guess."""
    forwarded = request.pop("forwarded", "")
    headers = ({"X-Forwarded-For": forwarded.format(number)} for number in range(times))
    return [sign_in(Client(), password="wrong guess", headers=each, **request).status_code for each in headers]


def test_behind_a_proxy_the_lock_holds_for_the_guessers_address_alone(owner, with_password, settings):
    settings.PROXY_COUNT = 1
    with_password(owner)
    assert guess(6, forwarded="192.0.2.{}, 198.51.100.7") == [400] * 4 + [429] * 2
    assert sign_in(Client(), headers={"X-Forwarded-For": "198.51.100.8, 198.51.100.7"}).status_code == 429
    assert sign_in(Client(), headers={"X-Forwarded-For": "198.51.100.8"}).status_code == 302


@pytest.mark.parametrize(
    ("proxies", "peer", "forwarded"),
    [(0, "127.0.0.1", "192.0.2.{}"), (1, "1.2.3.4", "192.0.2.{}"), (1, "127.0.0.1", "x{}"), (2, "::1", "192.0.2.{}")],
)
def test_a_forged_header_does_not_dodge_the_lock(owner, settings, proxies, peer, forwarded):
    settings.PROXY_COUNT = proxies
    assert guess(6, forwarded=forwarded, REMOTE_ADDR=peer) == [400] * 4 + [429] * 2


def test_guesses_from_many_addresses_are_bounded_and_spare_a_known_browser(client, owner, with_password, settings):
    settings.PROXY_COUNT = 1
    sign_in(client, with_password(owner).user.username)
    client.post("/sign-out/")
    assert guess(26, forwarded="192.0.2.{}") == [400] * 24 + [429] * 2
    assert sign_in(client).status_code == 302


def test_through_a_tunnel_a_known_browser_has_its_own_count(client, owner, member, with_password):
    colleague = Client()
    for browser, person in ((client, owner), (colleague, member)):
        sign_in(browser, with_password(person).user.username)
        browser.post("/sign-out/")
    assert guess(5)[-1] == 429
    assert sign_in(colleague).status_code == 429
    assert [sign_in(client, password="wrong guess").status_code for _ in range(5)] == [400] * 4 + [429]
    assert sign_in(client).status_code == 429


def test_sign_ins_sign_outs_and_lock_outs_are_audited_in_each_team(client, owner, with_password):
    other = create_team(with_password(owner), "side project")
    client.post(sign_in_link(owner))
    client.post("/sign-out/")
    sign_in(client)
    guess(7, REMOTE_ADDR="192.0.2.1")
    for team in (owner.team, other.team):
        entries = team.audit_entries.filter(action__startswith="account.", actor="owner").order_by("id")
        assert list(entries.values_list("action", "detail")) == [
            ("account.sign_in", {"by": "link", "address": "127.0.0.1"}),
            ("account.sign_out", {"address": "127.0.0.1"}),
            ("account.sign_in", {"by": "password", "address": "127.0.0.1"}),
            ("account.lock_out", {"address": "192.0.2.1"}),
        ]


def test_only_owners_see_where_others_sign_in(api, web, owner, member, viewer):
    addresses = {owner: "192.0.2.1", member: "192.0.2.2", viewer: "192.0.2.3"}
    for each, address in addresses.items():
        Client().post(sign_in_link(each), REMOTE_ADDR=address)
    for each, own in addresses.items():
        for text in (api(each).get("/api/v1/audit-log/?q=192.0.2").text, web(each).get("/team/audit/").text):
            seen = [address for address in addresses.values() if address in text]
            assert seen == (list(addresses.values()) if each == owner else [own])


def test_a_preview_neither_spends_a_link_nor_gets_a_session(client, owner):
    link, previewer = sign_in_link(owner), Client(enforce_csrf_checks=True)
    previewer.head(link)
    assert "Sign in as owner" in previewer.get(link, follow=True).text
    assert previewer.post(link).status_code == 403
    assert not is_signed_in(previewer)
    client.post(link)
    assert is_signed_in(client)


def test_a_link_signs_in_once_and_is_stored_as_a_hash(client, owner):
    link = sign_in_link(owner, "/team/")
    assert urlsplit(link).path.split("/")[2] not in str(list(SignInLink.objects.values()))
    page = client.post(link, follow=True)
    assert page.redirect_chain == [("/team/", 302)] and "You have no password yet" in page.text
    assert client.get(link).url == "/team/"
    stranger = Client()
    assert (stranger.get(link).status_code, stranger.post(link).status_code) == (404, 404)
    assert not is_signed_in(stranger)


def test_an_expired_link_signs_nobody_in(client, owner):
    link = sign_in_link(owner)
    SignInLink.objects.update(expires_at=timezone.now())
    assert "no longer works" in client.post(link).text
    assert not is_signed_in(client)


def test_changing_the_password_ends_other_sessions_and_links(web, owner, with_password):
    with_password(owner)
    here, elsewhere, link = web(owner), web(owner), sign_in_link(owner)
    assert here.post("/account/password/", NEW).status_code == 400
    assert "not your current password" in here.post("/account/password/", NEW | {"current_password": "no"}).text
    assert here.post("/account/password/", NEW | {"current_password": PASSWORD}).status_code == 302
    assert is_signed_in(here) and not is_signed_in(elsewhere)
    assert Client().get(link).status_code == 404
    assert sign_in(Client()).status_code == 400
    assert sign_in(Client(), password=NEW["new_password"]).status_code == 302


@pytest.mark.parametrize(
    ("new", "repeated", "cause"),
    [
        ("short", "short", "at least 10 characters"),
        ("password123", "password123", "too common"),
        ("quartz meadow 42", "quartz meadow 43", "differ"),
        ("x" * 1001, "x" * 1001, "at most 1,000"),
    ],
)
def test_a_weak_or_mistyped_password_is_refused(web, owner, new, repeated, cause):
    response = web(owner).post("/account/password/", {"new_password": new, "repeat_password": repeated})
    assert response.status_code == 400 and cause in response.text
    owner.user.refresh_from_db()
    assert not owner.user.has_usable_password()


def test_a_fresh_link_stands_in_for_a_forgotten_password_once(client, owner, with_password):
    client.post(sign_in_link(with_password(owner)))
    assert client.post("/account/password/", NEW).status_code == 302
    assert client.post("/account/password/", NEW).status_code == 400


def test_an_old_session_from_a_link_needs_the_current_password(client, owner, with_password, monkeypatch):
    client.post(sign_in_link(with_password(owner)))
    monkeypatch.setattr(account, "RECOVERY_SECONDS", 0)
    assert client.post("/account/password/", NEW).status_code == 400


def test_the_api_changes_a_password_but_sets_no_first_one(api, owner, with_password):
    change = {"current_password": PASSWORD, "new_password": NEW["new_password"]}
    assert api(owner).post("/api/v1/account/password/", change).status_code == 409
    assert api(with_password(owner)).post("/api/v1/account/password/", change).status_code == 204
    assert sign_in(Client(), password=NEW["new_password"]).status_code == 302


def test_wrong_current_passwords_count_towards_the_throttle(api, web, owner, with_password):
    caller, change = api(with_password(owner)), {"current_password": "wrong guess", "new_password": "quartz meadow 42"}
    answers = [caller.post("/api/v1/account/password/", change) for _ in range(5)]
    assert [answer.status_code for answer in answers] == [400] * 4 + [429]
    assert answers[-1].json()["field"] == "current_password"
    assert sign_in(Client()).status_code == 429


def test_a_deactivated_user_is_signed_out(web, owner):
    client = web(owner)
    assert client.get("/runs/").status_code == 200
    owner.user.is_active = False
    owner.user.save()
    assert client.get("/runs/").url.endswith("?next=/runs/")
