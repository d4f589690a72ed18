"""Quotas, which the operator sets and a team's owner cannot raise."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from django.db import connection

from recipes.actions.endpoints import Account
from runs.actions.workers import claim_run
from runs.protocol.endpoints import LimitReached
from tests.support.runs import COMMAND, QUICKSTART, finish, make_worker, mark_qualified, queued_run, start

GPUS = [{"id": f"GPU-{index}", "name": "A test GPU", "memory_mb": 81920} for index in range(8)]


@pytest.fixture
def limit(api, owner, outsider):
    def set_quota(**body):
        answer = api(owner).patch(f"/api/v1/quotas/{outsider.team_id}/", body)
        assert answer.status_code == 200, answer.json()
        return answer.json()

    return set_quota


def test_an_owner_can_neither_raise_a_quota_nor_leave_it_for_a_new_team(api, web, outsider, limit):
    limit(monthly_spending="1.50")
    caller = api(outsider)
    assert caller.patch(f"/api/v1/quotas/{outsider.team_id}/", {"monthly_spending": None}).status_code == 403
    assert web(outsider).post(f"/workers/quotas/{outsider.team_id}/", {"monthly_spending": "9"}).status_code == 403
    assert caller.post("/api/v1/account/teams/", {"name": "unlimited"}).status_code == 403
    caller.patch("/api/v1/team/", {"monthly_budget": "1000"})
    assert caller.get("/api/v1/spending/").json()["available"] == "1.50"
    assert [each["team_name"] for each in caller.get("/api/v1/quotas/").json()["results"]] == ["elsewhere"]
    [entry] = caller.get("/api/v1/audit-log/", {"action": "quota"}).json()["results"]
    assert (entry["actor"], entry["detail"]) == ("owner", {"from": None, "to": "1.50"})
    limit(monthly_spending=None)
    assert caller.post("/api/v1/account/teams/", {"name": "unlimited"}).status_code == 201


def test_every_way_to_spend_is_held_to_the_monthly_quota(api, owner, outsider, limit):
    worker, caller = make_worker(), api(outsider)
    mark_qualified(owner)
    ended, live = finish(start(queued_run(outsider))), queued_run(outsider)
    limit(monthly_spending="1.50")
    recipe = {"recipe": QUICKSTART, "spending_limit": "50"}
    for route, body in [
        ("runs/", COMMAND),
        ("runs/", recipe),
        ("runs/", recipe | {"settings": {"overrides": {"temperature": [1, 2]}}}),
        (f"runs/{ended.id}/resume/", {}),
        (f"runs/{live.id}/limits/", {"spending_limit": "1.51"}),
        (f"recipes/{QUICKSTART}/qualify/", {"spending_limit": "50"}),
    ]:
        refused = caller.post(f"/api/v1/{route}", body)
        assert refused.status_code == 409 and "operator's monthly quota of $1.50" in refused.json()["detail"], route
    with pytest.raises(LimitReached, match="monthly quota"):
        Account(outsider.team_id, worker.id, Decimal(5)).reserve("judge", Decimal("0.51"), alone=True)
    assert caller.post("/api/v1/runs/", COMMAND | {"spending_limit": "0.50"}).status_code == 201


def test_runs_wait_for_the_gpu_quota_in_their_order_and_hold_up_no_other_team(api, owner, outsider, limit):
    worker, caller = make_worker(slots=8, gpus=GPUS), api(outsider)
    limit(gpus=3)
    refused = caller.post("/api/v1/runs/", COMMAND | {"gpus": 4})
    assert refused.status_code == 409 and "quota for this team is 3" in refused.json()["detail"]
    first, large, small, plain = (queued_run(outsider, gpus=gpus) for gpus in (2, 3, 1, 0))
    others = queued_run(owner, gpus=4)
    assert [claim_run(worker) for _ in range(4)] == [first, plain, others, None]
    assert "with 2 of 3 in use" in caller.get(f"/api/v1/runs/{large.id}/").json()["waiting_for"]
    assert "kept for an earlier run" in caller.get(f"/api/v1/runs/{small.id}/").json()["waiting_for"]
    assert limit().items() >= {"gpus": 3, "gpus_in_use": 2, "runs_in_use": 2}.items()
    finish(first)
    limit(gpus=2)
    assert [claim_run(worker), claim_run(worker)] == [small, None]
    assert "larger quota" in caller.get(f"/api/v1/runs/{large.id}/").json()["waiting_for"]


@pytest.mark.django_db(transaction=True)
def test_workers_that_claim_together_take_no_more_than_the_quota(outsider, limit):
    workers = [make_worker(name=f"worker-{index}") for index in range(4)]
    limit(runs=1)
    for _ in workers:
        queued_run(outsider)
    together = threading.Barrier(len(workers))

    def claim(worker):
        connection.ensure_connection()
        together.wait()
        try:
            return claim_run(worker)
        finally:
            connection.close()

    with ThreadPoolExecutor(len(workers)) as pool:
        assert sum(run is not None for run in pool.map(claim, workers)) == 1


def test_the_form_sets_a_quota_and_names_a_bad_field(api, web, owner, outsider):
    address = f"/workers/quotas/{outsider.team_id}/"
    refused = web(owner).post(address, {"monthly_spending": "5", "gpus": "-1"})
    assert refused.status_code == 400 and 'aria-invalid="true"' in refused.text
    assert web(owner).post(address, {"monthly_spending": "$1,000.50", "runs": "0"}).status_code == 302
    assert "of $1,000.50" in web(outsider).get("/workers/quotas/").text
    assert "allows no runs" in api(outsider).post("/api/v1/runs/", COMMAND).json()["detail"]
    assert api(outsider).post("/api/v1/runs/", {"external": True}).status_code == 201
