import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import connection
from django.test import Client
from django.utils import timezone

from teams.actions.teams import add_user, first_owner
from teams.models import Invitation, Role, Team, User
from teams.refusals import Conflict, Refused
from tests.support.runs import external_run
from tests.teams.conftest import PASSWORD


def invitation(caller, role="viewer"):
    return caller.post("/api/v1/invitations/", {"role": role, "note": "For the new starter"}).json()


def sign_up(client, url, username="newcomer", password=PASSWORD):
    return client.post(url, {"username": username, "new_password": password, "repeat_password": password})


def roles(team):
    return dict(team.memberships.values_list("user__username", "role"))


def at_once(*calls):
    barrier = Barrier(len(calls))

    def call(function):
        barrier.wait()
        try:
            return function().status_code
        finally:
            connection.close()

    with ThreadPoolExecutor(len(calls)) as pool:
        return sorted(pool.map(call, calls))


def test_an_invitation_is_shown_once_and_lets_one_person_join(web, client, owner):
    made = web(owner).post("/team/", {"role": "viewer", "note": "", "days": "7"})
    url = re.search(r"http\S+/join/[\w-]+/", made.text)[0]
    key = url.split("/")[-2]
    assert "no-store" in made["Cache-Control"]
    assert key not in web(owner).get("/team/").text + str(list(Invitation.objects.values()))
    assert "Join lab" in client.get(url).text
    assert sign_up(client, url).status_code == 302
    assert client.get("/team/").status_code == 200
    assert sign_up(Client(), url, "second").status_code == 404
    assert roles(owner.team) == {"owner": "owner", "newcomer": "viewer"}


@pytest.mark.parametrize(
    ("username", "password", "cause"),
    [("OWNER", PASSWORD, "is taken"), ("two words", PASSWORD, "cannot be a username"), ("fine", "short", "too short")],
)
def test_a_refused_sign_up_keeps_the_invitation(api, client, owner, username, password, cause):
    url = invitation(api(owner))["url"]
    refused = sign_up(client, url, username, password)
    assert refused.status_code == 400 and cause in refused.text and f'value="{username}"' in refused.text
    assert sign_up(client, url).status_code == 302


def test_someone_with_an_account_joins_by_page_or_api(api, web, owner, outsider):
    browser = web(outsider)
    assert browser.post(invitation(api(owner), "member")["url"]).status_code == 302
    assert browser.get("/team/").context["request"].member.team == owner.team
    joined = api(owner).post("/api/v1/account/teams/join/", {"url": invitation(api(outsider))["url"]}).json()
    account = Client().get("/api/v1/account/", headers={"Authorization": f"Bearer {joined['token']}"}).json()
    assert (account["username"], account["team"], account["role"]) == ("owner", "elsewhere", "viewer")


def test_an_invitation_neither_promotes_nor_is_spent_by_a_member(api, web, owner, viewer):
    url = invitation(api(owner), "owner")["url"]
    assert "already in lab" in web(viewer).post(url).text
    assert roles(owner.team)["viewer"] == "viewer" and Invitation.objects.count() == 1


@pytest.mark.parametrize("ending", ["revoked", "expired", "inviter demoted", "inviter promoted again"])
def test_an_invitation_that_has_ended_admits_nobody(api, client, owner, member, ending):
    made = invitation(api(owner))
    if ending == "revoked":
        api(owner).delete(f"/api/v1/invitations/{made['id']}/")
    elif ending == "expired":
        Invitation.objects.update(expires_at=timezone.now())
    else:
        api(owner).patch(f"/api/v1/members/{member.id}/", {"role": "owner"})
        api(member).patch(f"/api/v1/members/{owner.id}/", {"role": "viewer"})
    if ending == "inviter promoted again":
        assert api(member).patch(f"/api/v1/members/{owner.id}/", {"role": "owner"}).status_code == 200
    assert sign_up(client, made["url"]).status_code == 404
    assert not User.objects.filter(username="newcomer").exists()


def test_of_two_people_with_one_link_one_joins(transactional_db, api, owner):
    url = invitation(api(owner))["url"]
    assert at_once(lambda: sign_up(Client(), url, "first"), lambda: sign_up(Client(), url, "second")) == [302, 404]
    assert User.objects.count() == 2


def test_a_new_role_applies_to_existing_tokens(api, web, owner, member):
    token = api(member)
    web(owner).post(f"/team/members/{member.id}/role/", {"role": "viewer"})
    assert token.post("/api/v1/runs/", {"external": True}).status_code == 403


def test_a_member_cannot_manage_people(api, owner, member):
    assert api(member).patch(f"/api/v1/members/{member.id}/", {"role": "owner"}).status_code == 403
    assert api(member).delete(f"/api/v1/members/{owner.id}/").status_code == 403
    assert api(member).post("/api/v1/invitations/", {"role": "owner"}).status_code == 403
    assert api(member).post("/api/v1/account/teams/", {"name": "no budget"}).status_code == 403


def test_the_last_owner_stays(api, owner):
    assert api(owner).patch(f"/api/v1/members/{owner.id}/", {"role": "member"}).status_code == 409
    assert "only owner" in api(owner).delete(f"/api/v1/members/{owner.id}/").json()["detail"]
    with pytest.raises(Conflict):
        add_user("owner", "lab", Role.VIEWER)


def test_two_owners_who_leave_at_once_leave_one(transactional_db, api, owner, member):
    first, second = api(owner), api(member)
    first.patch(f"/api/v1/members/{member.id}/", {"role": "owner"})
    leaving = (
        lambda: first.delete(f"/api/v1/members/{owner.id}/"),
        lambda: second.delete(f"/api/v1/members/{member.id}/"),
    )
    assert at_once(*leaving) == [204, 409]


def test_a_removed_member_loses_access_and_their_runs_stay(api, web, owner, member):
    token, browser, run = api(member), web(member), external_run(member)
    assert api(owner).delete(f"/api/v1/members/{member.id}/").status_code == 204
    assert token.get("/api/v1/runs/").status_code == 401
    assert "not in a team" in browser.get("/team/", follow=True).text
    assert api(owner).get(f"/api/v1/runs/{run.id}/").status_code == 200


def test_an_invitation_does_not_outlive_a_demotion_by_the_operator(api, client, owner, member):
    url = invitation(api(owner))["url"]
    for username, role in (("member", Role.OWNER), ("owner", Role.VIEWER), ("owner", Role.OWNER)):
        add_user(username, "lab", role)
    assert sign_up(client, url).status_code == 404


def test_recovery_finds_a_team_that_was_renamed(api, owner):
    for name in ("second", "third"):
        api(owner).patch("/api/v1/team/", {"name": name})
    assert add_user("owner") == (owner, [])
    assert add_user("owner", "lab", Role.OWNER) == (owner, ["The team lab is now named third."])
    with pytest.raises(Conflict, match="now named third"):
        add_user("newcomer", "lab", Role.MEMBER)
    assert (Team.objects.count(), User.objects.count()) == (1, 1)
    assert add_user("owner", "lab", Role.OWNER, new_team=True)[1] == ["Created the team lab."]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("Owner", "lab", Role.OWNER), "already a user owner"),
        (("owner", "LAB", Role.OWNER), "already a team named lab"),
        (("onwer",), "No team has a user onwer"),
        (("owner", "lba"), "Give --role"),
    ],
)
def test_a_slip_in_adduser_creates_nothing(owner, arguments, cause):
    with pytest.raises(Refused, match=cause):
        add_user(*arguments)
    assert (Team.objects.count(), User.objects.count()) == (1, 1)


def test_two_teams_do_not_differ_by_case_alone(api, owner, outsider):
    assert api(outsider).patch("/api/v1/team/", {"name": "Lab"}).status_code == 409
    assert api(outsider).post("/api/v1/account/teams/", {"name": "LAB"}).status_code == 409
    assert api(owner).patch("/api/v1/team/", {"name": "Lab"}).status_code == 200


def test_only_the_first_team_is_the_operators(db):
    first = first_owner()
    assert first.team.is_operator and first_owner() == first and not first.user.has_usable_password()
    assert not add_user("guest", "visitors", Role.OWNER)[0].team.is_operator
    with pytest.raises(Refused):
        add_user("(operator)", "visitors", Role.OWNER)
