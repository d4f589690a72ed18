import re
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from console.services.access import write_connection
from console.services.folder import DataFolder
from runs.models import Run
from teams.models import AuditEntry, Token
from tests.support.runs import external_run


def status_with(key):
    return Client().get("/api/v1/account/", headers={"Authorization": f"Bearer {key}"}).status_code


def test_a_token_is_shown_once_stored_as_a_hash_and_revocable(web, viewer):
    browser = web(viewer)
    made = browser.post("/account/", {"name": "<b>laptop</b>"})
    key = re.search(r"hld_[\w-]{40,}", made.text)[0]
    assert "no-store" in made["Cache-Control"] and "<b>laptop" not in made.text
    assert status_with(key) == 200
    token = Token.objects.get()
    assert token.last_used_at
    assert key not in browser.get("/account/").text + str([*Token.objects.values(), *AuditEntry.objects.values()])
    browser.post(f"/account/tokens/{token.id}/revoke/")
    assert status_with(key) == 401


def test_a_token_lasts_90_days_unless_told_otherwise(api, web, owner):
    caller, browser = api(owner), web(owner)
    Token.objects.update(expires_at=None)
    for name, body in {"a": {}, "b": {"days": 2}, "c": {"days": None}}.items():
        caller.post("/api/v1/tokens/", {"name": name} | body)
    for name, days in {"d": "7", "e": "never"}.items():
        browser.post("/account/", {"name": name, "days": days})
    tokens = Token.objects.exclude(name="tests").order_by("name")
    days = [each.expires_at and round((each.expires_at - each.created_at) / timedelta(days=1)) for each in tokens]
    assert days == [90, 2, None, 7, None]
    assert {caller.post("/api/v1/tokens/", {"name": "x", "days": n}).status_code for n in (0, 10**9, "1")} == {400}


def test_no_token_outlives_the_one_that_made_it(api, owner):
    caller, end = api(owner), timezone.now() + timedelta(days=3)
    Token.objects.update(expires_at=end)
    for body in ({"name": "a"}, {"name": "b", "days": 365}, {"name": "c", "days": 1}):
        assert caller.post("/api/v1/tokens/", body).status_code == 201
    assert caller.post("/api/v1/account/teams/", {"name": "side project"}).status_code == 201
    refused = caller.post("/api/v1/tokens/", {"name": "d", "days": None})
    assert (refused.status_code, refused.json()["field"]) == (400, "days")
    ends = dict(Token.objects.values_list("name", "expires_at"))
    assert ends.pop("c") < end and ends == dict.fromkeys(("tests", "a", "b", "First token"), end)
    assert AuditEntry.objects.get(target="b").detail["days"] == 3


def test_an_expired_token_is_refused_and_says_so(api, web, owner):
    caller = api(owner)
    Token.objects.update(expires_at=timezone.now())
    refused = caller.get("/api/v1/runs/")
    assert refused.status_code == 401 and "expired on" in refused.json()["detail"]
    assert "Expired" in web(owner).get("/account/").text
    old = api(owner).get("/api/v1/tokens/").json()["results"][1]
    assert (old["expired"], old["last_used_at"]) == (True, None)


def test_an_expired_token_only_finishes_the_runs_begun_in_its_time(api, owner, member):
    earlier, caller = external_run(member), api(member)
    own, others = external_run(member), external_run(owner)
    Token.objects.update(expires_at=timezone.now())
    later, route = external_run(member), f"/api/v1/runs/{own.id}/"
    beats = [caller.post(f"/api/v1/runs/{run.id}/heartbeat/").status_code for run in (own, earlier, others, later)]
    assert beats == [200, 401, 401, 401]
    assert (caller.patch(route, {"name": "new"}).status_code, caller.get(f"{route}logs/").status_code) == (401, 401)
    assert caller.post(f"{route}finish/", {"status": "succeeded"}).status_code == 200
    assert caller.get(f"{route}comparison/").status_code == 200
    Run.objects.filter(pk=own.pk).update(concluded_at=timezone.now() - timedelta(hours=1))
    assert caller.get(route).status_code == 401


def test_the_operators_own_token_never_expires(owner, tmp_path):
    first, second = (write_connection(DataFolder(tmp_path), "http://127.0.0.1:8000", owner) for _ in range(2))
    assert first == second and Token.objects.get().expires_at is None


def test_an_owner_revokes_anyones_token_and_others_only_their_own(api, owner, member, viewer):
    made = api(member).post("/api/v1/tokens/", {"name": "cluster"}).json()
    assert {row["username"] for row in api(viewer).get("/api/v1/tokens/").json()["results"]} == {"viewer"}
    assert api(viewer).delete(f"/api/v1/tokens/{made['id']}/").status_code == 404
    assert made["token"] not in api(owner).get("/api/v1/tokens/").text
    assert status_with(made["token"]) == 200
    assert api(owner).delete(f"/api/v1/tokens/{made['id']}/").status_code == 204
    assert status_with(made["token"]) == 401


@pytest.mark.parametrize("name", ["", "   ", "x" * 101, "bell\a", 7])
def test_a_bad_name_is_refused(api, owner, name):
    refused = api(owner).post("/api/v1/tokens/", {"name": name})
    assert (refused.status_code, refused.json()["field"]) == (400, "name")


def test_a_session_is_no_token_and_a_token_no_session(api, web, owner):
    assert web(owner).get("/api/v1/account/").status_code == 401
    assert api(owner).get("/account/").status_code == 302
