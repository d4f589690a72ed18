import html
import re

from django.utils.html import strip_tags

from teams.actions.audit import record, record_for_account
from tests.support.runs import COMMAND, make_worker


def actions(caller, query=""):
    return [row["action"] for row in caller.get(f"/api/v1/audit-log/{query}").json()["results"]]


def test_launches_stops_budgets_secrets_and_members_are_recorded(api, web, owner, member, outsider):
    make_worker()
    caller = api(owner)
    run = caller.post("/api/v1/runs/", COMMAND | {"name": "<i>night</i> run"}).json()
    caller.post(f"/api/v1/runs/{run['id']}/stop/")
    caller.patch("/api/v1/team/", {"monthly_budget": "250"})
    caller.patch("/api/v1/team/", {"monthly_budget": "250.00"})
    caller.put("/api/v1/secrets/KEY/", {"value": "long enough"})
    caller.delete("/api/v1/secrets/KEY/")
    caller.patch(f"/api/v1/members/{member.id}/", {"role": "viewer"})
    caller.delete(f"/api/v1/members/{member.id}/")
    assert actions(caller)[::-1] == [
        *("token.create", "run.launch", "run.stop", "budget.monthly"),
        *("secret.create", "secret.delete", "member.role", "member.remove"),
    ]
    assert actions(caller, "?action=secret") == ["secret.delete", "secret.create"]
    assert actions(caller, "?q=NIGHT+stop") == ["run.stop"]
    assert actions(api(outsider)) == ["token.create"]
    page = web(owner).get("/team/audit/").text
    words = " ".join(strip_tags(page).split())
    assert "<i>night" not in page and "Budget 1 Member 2 Run 2 Secret 2 Token 1" in words
    assert "owner changed the monthly budget of lab · from none to $250.00" in words
    assert "owner changed the role of member · from member to viewer" in words


def test_search_finds_each_entry_by_the_words_that_it_shows(api, web, owner, member):
    make_worker()
    caller, browser = api(owner), web(owner)
    run = caller.post("/api/v1/runs/", COMMAND | {"name": 'a "naïve" C:\\run', "spending_limit": "1200.50"}).json()
    caller.post(f"/api/v1/runs/{run['id']}/stop/")
    caller.patch("/api/v1/team/", {"monthly_budget": "2500", "default_spending_limit": "0.5", "name": "Lab 2"})
    caller.patch(f"/api/v1/members/{member.id}/", {"role": "viewer"})
    caller.post("/api/v1/invitations/", {"role": "member"})
    record_for_account(owner.user, "account.lock_out", address="192.0.2.1")

    def sentences(words=""):
        cells = re.findall(r"<td>(.*?)</td>", browser.get("/team/audit/", {"q": words}).text, re.DOTALL)
        return [" ".join(html.unescape(strip_tags(cell)).split()) for cell in cells]

    shown = sentences()
    assert len(shown) == 9 and shown[0] == "owner was locked out after too many wrong passwords · address 192.0.2.1"
    assert [sentences(sentence) for sentence in shown] == [[sentence] for sentence in shown]
    assert actions(caller, "?q=Stopped") == ["run.stop"]


def test_the_page_goes_through_every_entry_and_keeps_its_filter(web, owner):
    for number in range(60):
        record(owner, "secret.create", f"KEY_{number}")
        record(owner, "token.create", "other")
    first = web(owner).get("/team/audit/?action=secret").text
    second = web(owner).get(html.unescape(re.search(r'href="(\S+)" rel="next"', first)[1])).text
    assert re.findall(r"KEY_(\d+)", first + second) == [str(number) for number in reversed(range(60))]
    assert 'rel="next"' not in second and 'rel="prev"' in second and 'rel="prev"' not in first
