"""Adding an endpoint, and what its requests cost when it misbehaves."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from decimal import Decimal

import pytest

from recipes.actions.endpoints import Account, create_endpoint
from recipes.queries.endpoints import pinned_endpoint
from runs.protocol.endpoints import ChatFailed, ChatRequest, LimitReached
from runs.queries.spending import spending_of
from teams.actions.secrets import set_secret
from tests.support.chat_server import KEY, completion
from tests.support.runs import make_worker
from workers.endpoints import MeteredChat

ASKED = ChatRequest(messages=[{"role": "user", "content": "3 + 4?"}], max_tokens=20)
USUAL, MOST = Decimal("0.02"), Decimal("0.347")


def connected(member, server, limit=100, **fields):
    create_endpoint(member, server.endpoint(**fields))
    account = Account(member.team_id, make_worker().id, Decimal(limit))
    return closing(MeteredChat(member.team, [pinned_endpoint(member.team, "endpoint:api", "model")], account))


def test_a_key_goes_in_and_never_comes_out(api, web, member, viewer, server):
    client = api(member)
    set_secret(member, "API_KEY", "another-long-key")
    refused = {
        "url": server.endpoint(url="http://127.0.0.1:1/v1"),
        "secret": server.endpoint(secret="MISSPELT_KEY"),
        "input_price": server.endpoint(input_price="-1"),
        "name": server.endpoint(name="a/b"),
    }
    for field, body in refused.items():
        response = client.post("/api/v1/endpoints/", body)
        assert response.status_code == 400 and f'"{field}"' in response.text
    assert client.post("/api/v1/endpoints/", server.endpoint()).status_code == 201
    assert client.post("/api/v1/endpoints/", server.endpoint(input_price="0")).status_code == 409
    assert web(member).post("/team/endpoints/", server.endpoint("named", secret="API_KEY")).status_code == 302

    listed = api(viewer).get("/api/v1/endpoints/")
    assert [(each["has_key"], each["secret_name"]) for each in listed.json()["results"]] == [
        (True, None),
        (True, "API_KEY"),
    ]
    assert KEY not in listed.text + web(viewer).get("/team/endpoints/").text + client.get("/api/v1/audit-log/").text


@pytest.mark.django_db(transaction=True)
def test_faults_are_retried_or_reported_and_cost_what_they_could_have(member, server, web, api):
    def spent_on(*script):
        server.script, before = list(script), spending_of(member.team).spent
        try:
            said = chat("endpoint:api", ASKED).text
        except ChatFailed as failure:
            said = str(failure)
        assert server.script == [] and KEY not in said
        return said, spending_of(member.team).spent - before

    with connected(member, server) as chat:
        assert spent_on((429, {}), (503, {}), completion("7")) == ("7", USUAL)
        assert spent_on(completion("7", usage=None)) == ("7", MOST)
        assert spent_on(completion("7", usage={"prompt_tokens": 0, "completion_tokens": 0})) == ("7", MOST)
        assert spent_on(None, completion("7")) == ("7", MOST + USUAL)
        assert spent_on(completion(f"Your key is {KEY}")) == ("Your key is [secret]", USUAL)
        assert spent_on(*[(500, KEY)] * 6) == ('The endpoint api answered 500: "[secret]". It was tried 6 times.', 0)
        assert spent_on((401, KEY[:12])) == ("The endpoint api answered 401: it does not accept the key.", 0)
        assert "is not followed" in spent_on((307, {}))[0]
        assert spent_on((200, ["other"])) == ("The endpoint api sent something that is not a chat completion.", MOST)
        assert spent_on(completion(None, finish_reason="error"), completion("7")) == ("7", 2 * USUAL)
        assert "content filter" in spent_on(completion(None, finish_reason="content_filter"))[0]
        renamed = (400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        assert spent_on(renamed, completion("7")) == ("7", USUAL)

    assert server.requests[-1]["max_completion_tokens"] == 20 and "max_tokens" not in server.requests[-1]
    assert {(each["path"], each["key"]) for each in server.requests} == {("/v1/chat/completions", f"Bearer {KEY}")}
    assert "Try it and grader checks" in web(member).get("/spending/").text
    [charge] = api(member).get("/api/v1/spending/charges/").json()["results"]
    assert (charge["run"], charge["endpoint"], charge["prompt_tokens"]) == (None, "api", 70)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(("limit", "budget", "tokens"), [(2, None, 100), (100, 2, 100), (2, None, 550)])
def test_requests_in_flight_keep_to_the_limit_and_the_budget(member, server, limit, budget, tokens):
    """With 550 tokens, the server bills more than the request could honestly have held."""
    member.team.monthly_budget = budget
    member.team.save()
    server.answer = lambda body: completion("7", {"prompt_tokens": tokens, "completion_tokens": 0})

    def ask(_):
        with suppress(LimitReached):
            return chat("endpoint:api", ASKED).cost
        return 0

    with connected(member, server, limit) as chat, ThreadPoolExecutor(16) as pool:
        cost = sum(pool.map(ask, range(32)))
    assert Decimal("1.6") < cost == spending_of(member.team).spent == Decimal(tokens * len(server.requests)) / 1000 <= 2
