import json
from decimal import Decimal

import pytest

from runs.actions.ingest import ingest
from runs.models import Run
from tests.support.runs import COMMAND, completion, external_run, finish, queued_run, start


def every_row(client, url):
    rows = []
    while url:
        page = client.get(url).json()
        rows, url = rows + page["results"], page["next"]
    return rows


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer", "Basic b3duZXI6", "Bearer é"])
def test_a_request_without_a_good_token_is_told_how_to_send_one(api, header):
    response = api().get("/api/v1/runs/", headers={"Authorization": header} if header else {})
    assert (response.status_code, response["Content-Type"]) == (401, "application/problem+json")
    assert "Bearer TOKEN" in response.json()["detail"]


def test_a_browsers_session_does_not_open_the_api(web, owner):
    assert web(owner).get("/api/v1/runs/").status_code == 401


@pytest.mark.parametrize("url", ["/api/v1/runs", "/api/v1/runs/17/", "/api/v1/nothing/"])
def test_an_unknown_route_is_a_problem_too(api, owner, url):
    response = api(owner).post(url)
    assert (response.status_code, response["Content-Type"]) == (404, "application/problem+json")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b"[" * 50_000, 400, "nested"),
        (b" " * 3_000_000, 413, "2 MiB"),
    ],
    ids=range(5),
)
def test_a_body_that_cannot_be_read_says_why(api, owner, body, status, cause):
    response = api(owner).post("/api/v1/runs/", body, content_type="application/json")
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_json_is_read_under_the_content_type_that_curl_sends_by_default(api, owner):
    response = api(owner).post("/api/v1/runs/", json.dumps(COMMAND), content_type="application/x-www-form-urlencoded")
    assert response.status_code == 201


@pytest.mark.parametrize("query", ["status=done", "sort=colour", "limit=0", "limit=1e3", "cursor=abc", "verdict=good"])
def test_a_bad_parameter_is_named(api, owner, query):
    response = api(owner).get(f"/api/v1/runs/?{query}")
    assert (response.status_code, response.json()["field"]) == (400, query.partition("=")[0])


@pytest.mark.parametrize(
    ("sort", "names"),
    [
        ("", "edcba"),
        ("created_at", "abcde"),
        ("-name", "edcba"),
        ("cost", "dbace"),
        ("-cost", "cadbe"),
        ("config.lr", "cabde"),
        ("-config.lr", "bacde"),
    ],
)
def test_paging_gives_each_run_once_in_order_with_unknown_values_last(api, owner, sort, names):
    rates = [{"lr": 9}, {"lr": 10}, {"lr": 1e-5}, {"lr": "auto"}, {}]
    for name, config, cost in zip("abcde", rates, ["2", "1", "3", "1", None], strict=True):
        run = external_run(owner, name=name, config=config)
        Run.objects.filter(pk=run.pk).update(cost=cost and Decimal(cost))
    rows = every_row(api(owner), f"/api/v1/runs/?limit=1&sort={sort}")
    assert "".join(row["name"] for row in rows) == names


def test_attempts_that_arrive_while_paging_are_neither_skipped_nor_repeated(api, owner):
    run, client = external_run(owner), api(owner)
    ingest(run.id, [completion("baseline", task, "failed" if task % 2 else "passed") for task in range(10)])
    first = client.get(f"/api/v1/runs/{run.id}/attempts/?outcome=passed&phase=baseline&limit=3").json()
    ingest(run.id, [completion("baseline", 10), completion("training", 11)])
    rows = first["results"] + every_row(client, first["next"])
    assert [row["task_id"] for row in rows] == ["0", "2", "4", "6", "8", "10"]


def test_runs_are_found_by_word_tag_and_id_and_archived_ones_step_aside(api, owner):
    client = api(owner)
    wanted, other = queued_run(owner, name="100% warm-up", tags=["ablation"]), queued_run(owner, name="other")

    def found(query):
        return [row["id"] for row in client.get(f"/api/v1/runs/?{query}").json()["results"]]

    for query in ("q=WARM+ablation", "q=%25", "tag=ablation", f"q={str(wanted.id)[:13]}"):
        assert found(query) == [str(wanted.id)]
    assert client.patch(f"/api/v1/runs/{wanted.id}/", {"archived": True}).status_code == 409
    client.post(f"/api/v1/runs/{wanted.id}/stop/")
    changed = client.patch(f"/api/v1/runs/{wanted.id}/", {"archived": True, "tags": [], "notes": "Too hot."}).json()
    assert (changed["tags"], changed["notes"], changed["name"]) == ([], "Too hot.", "100% warm-up")
    assert (found(""), found("archived=true")) == ([str(other.id)], [str(wanted.id)])


def test_the_list_of_runs_makes_as_many_queries_for_ten_as_for_one(api, owner, django_assert_max_num_queries):
    client = api(owner)
    for _ in range(10):
        ingest(external_run(owner).id, [completion("baseline", "a")])
    config = {"rate": 0.1, "huge": 10**30, "tiny": 5e-324, "é": [None, {"a": 1.0}]}
    ended = finish(start(queued_run(owner, tags=["a"], config=config)))
    with django_assert_max_num_queries(6):
        listed = client.get("/api/v1/runs/").json()["results"]
    assert len(listed) == 11
    assert listed[:2] == [client.get(f"/api/v1/runs/{key}/").json() for key in (ended.id, listed[1]["id"])]


def test_an_empty_filter_filters_nothing(api, owner):
    external_run(owner)
    queued_run(owner)
    client = api(owner)
    assert len(every_row(client, "/api/v1/runs/?q=&status=&kind=&verdict=&recipe=&tag=&archived=&sort=")) == 2
    assert len(every_row(client, "/api/v1/runs/?status=&status=queued&status=failed")) == 1


@pytest.mark.parametrize("amount", ["1,5", "$5", "1_0", True, "NaN", [1]])
def test_money_that_is_no_plain_decimal_is_told_how_to_be_one(api, owner, amount):
    problem = api(owner).post("/api/v1/runs/", COMMAND | {"spending_limit": amount}).json()
    assert (problem["field"], '"1000.50"' in problem["detail"]) == ("spending_limit", True)
