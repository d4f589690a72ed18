import pytest
from django.db import connection
from prometheus_client.parser import text_string_to_metric_families

from runs.actions.ingest import ingest
from tests.operations.test_probes import database_is_away
from tests.support.runs import completion, external_run, make_worker, queued_run, start

TOKEN = "for the scraper"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def scrape(db, client, settings):
    settings.METRICS_TOKEN = TOKEN
    return lambda: client.get("/metrics", headers=BEARER).text


def samples(text):
    return {
        (sample.name.removeprefix("heldout_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_only_the_metrics_token_opens_them(scrape, client, api, web, owner, settings):
    refused = [each.get("/metrics") for each in (client, api(owner), web(owner))]
    refused += [client.get("/metrics", headers={"Authorization": sent}) for sent in ("Bearer ", "Bearer é", TOKEN)]
    assert {(response.status_code, "heldout_" in response.text) for response in refused} == {(401, False)}
    assert client.get("/api/v1/runs/", headers=BEARER).status_code == 401
    settings.METRICS_TOKEN = ""
    assert client.get("/metrics", headers={"Authorization": "Bearer "}).status_code == 404


def test_they_count_runs_workers_and_events_and_name_nobody(scrape, client, owner):
    worker = make_worker(name="private", slots=3)
    make_worker(heartbeat_at=None)
    start(queued_run(owner, name="private"), worker)
    queued_run(owner)
    run = external_run(owner)
    ingest(run.id, [completion("baseline", "private"), {"kind": "nonsense"}])
    client.get(f"/api/v1/runs/{run.id}/")
    client.generic("PRIVATE", "/private")

    text = scrape()
    expected = {
        **{("runs", "queued"): 1, ("runs", "failed"): 0, ("workers", "online"): 1, ("workers", "offline"): 1},
        **{("slots",): 3, ("busy_slots",): 1, ("database_up",): 1, ("damaged_evidence_runs",): 0},
        **{("events_total", "accepted"): 1, ("events_total", "rejected"): 1},
    }
    found = samples(text)
    assert {key: found[key] for key in expected} == expected
    assert found["http_requests_total", "GET", "api:run", "401"] >= 1
    assert found["http_requests_total", "other", "none", "404"] >= 1
    assert [word for word in ("private", str(run.id), str(owner.team_id)) if word in text.lower()] == []


def test_without_the_database_its_figures_are_absent_and_not_zero(scrape):
    with connection.execute_wrapper(database_is_away):
        found = samples(scrape())
    assert (found["database_up",], ("slots",) in found) == (0, False)
