"""What a page reads must not grow with its run. Rows are counted by Postgres, so nothing here is timed."""

import random
import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from runs.actions.evidence import check
from runs.actions.ingest import ingest
from runs.actions.ingest.metrics import outline_live_runs
from runs.models import MetricOutline, SpanTally
from runs.queries.metrics import MOST_BUCKETS, step_buckets
from tests.pages.reading import address, links, text_of
from tests.support.runs import completion, external_run, finish

HELD_OUT, STEPS = 600, 2400


def rows_read(sql):
    """From the tables that grow with a run, whether or not the rows were returned."""

    def under(node):
        grows = node.get("Relation Name") in ("runs_attempt", "runs_steptally", "runs_metricpoint")
        own = (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
        return own * grows + sum(map(under, node.get("Plans", [])))

    with connection.cursor() as cursor:
        cursor.execute(f"EXPLAIN (ANALYZE, TIMING OFF, FORMAT JSON) {sql}")
        return under(cursor.fetchone()[0][0]["Plan"])


def test_no_page_reads_a_whole_phase(web, api, owner, monkeypatch):
    monkeypatch.setattr(check, "QUICK_BYTES", 100_000)
    run = external_run(owner)
    events = [completion("baseline", f"test/{n}", "failed") for n in range(HELD_OUT)]
    events += [completion("training", n, step=n, reward=1, output="x" if n == 7 else None) for n in range(STEPS)]
    events += [completion("evaluation", f"test/{n}", "passed" if n else "error", step=STEPS) for n in range(HELD_OUT)]
    assert ingest(run.id, events).rejected == []
    finish(run)
    with connection.cursor() as cursor:
        # A table this small is rightly read whole or sorted. The question is whether it has to be.
        cursor.execute("ANALYZE runs_attempt, runs_steptally; SET LOCAL random_page_cost = 1.1")
        cursor.execute("SET LOCAL enable_seqscan = off")
    filters = ["", "phase=evaluation", "outcome=error", "outcome=in_progress", "task_id=2000", "step=2000"]
    pages = [address("run", run), address("comparison", run), f"{address('comparison', run)}?from=500"]
    pages += [
        f"{address('attempts', run)}?{query}" for query in (*filters, "cursor=last", "phase=baseline&cursor=last")
    ]
    pages += [f"{address('attempt', run, 1000)}?{query}" for query in filters]
    routes = [f"/api/v1/runs/{run.id}/attempts/?{query}" for query in (*filters, "sort=-seq")]
    for client, urls in ((web(owner), pages), (api(owner), [*routes, f"/api/v1/runs/{run.id}/"])):
        for url in urls:
            with CaptureQueriesContext(connection) as queries:
                assert client.get(url).status_code == 200
            asked = [query["sql"] for query in queries if re.search("runs_(attempt|steptally)", query["sql"])]
            assert sum(map(rows_read, asked)) < 250, url


def test_a_short_runs_pages_read_no_point_of_a_long_one(web, owner):
    short, long = external_run(owner), external_run(owner)
    for run, steps in ((short, 10), (long, 20_000)):
        ingest(run.id, [{"kind": "metric", "step": step, "values": {"entropy": 1}} for step in range(steps)])
    finish(short)
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE runs_metricpoint, runs_metricseries")
    for tab in ("run", "comparison", "run-metrics"):
        with CaptureQueriesContext(connection) as queries:
            assert web(owner).get(address(tab, short)).status_code == 200
        assert 0 < sum(rows_read(query["sql"]) for query in queries if "runs_metricpoint" in query["sql"]) < 50, tab


@pytest.mark.parametrize("sort", ["seq", "-seq"])
def test_a_list_is_walked_back_from_its_last_page(web, api, owner, sort):
    run, client = external_run(owner), web(owner)
    ingest(run.id, [completion("training", n, "failed" if n % 2 else "passed") for n in range(240)])
    failed = sorted(range(2, 241, 2), reverse=sort == "-seq")

    def shown(page):
        return [int(link.split("/")[-2]) for link in links(page, "data-row")]

    first = client.get(address("attempts", run), {"outcome": "failed", "sort": sort})
    last = client.get(links(first, ">Last<")[0])
    before = client.get(links(last, 'rel="prev"')[0])
    start = client.get(links(before, 'rel="prev"')[0])
    assert [shown(last), shown(before), shown(start)] == [failed[-50:], failed[-100:-50], failed[:50]]
    assert shown(client.get(links(before, 'rel="next"')[0])) == shown(last)
    assert not links(last, 'rel="next"|>Last<') + links(start, 'rel="prev"|>First<')
    listed = api(owner).get(f"/api/v1/runs/{run.id}/attempts/?outcome=failed&sort={sort}").json()
    rest = api(owner).get(listed["next"]).json()
    assert [row["seq"] for row in listed["results"] + rest["results"]] == failed


def test_chips_give_no_count_where_counting_would_read_too_much(web, owner, monkeypatch):
    monkeypatch.setattr("console.web.runs.attempts.MOST_COUNTED", 2)
    run = external_run(owner)
    ingest(run.id, [completion("training", n, harness="pi" if n else "other") for n in range(4)])
    assert "Training 1 Passed 1" in text_of(web(owner).get(address("attempts", run), {"harness": "other"}))
    assert "Training Passed Remove" in text_of(web(owner).get(address("attempts", run), {"harness": "pi"}))


def test_the_curve_adds_up_whatever_order_the_steps_come_in(owner):
    rng, run = random.Random(0), external_run(owner)
    sent = []
    for low, high in [(5000, 5300), (5000, 5900), (5000, 5900), (10, 6000), (10, 20), (2**63 - 9, 2**63)]:
        steps = [rng.randrange(low, high) for _ in range(200)]
        sent += steps
        events = [completion("training", len(sent) + n, step=step, reward=step % 3) for n, step in enumerate(steps)]
        assert ingest(run.id, events).accepted == len(events)
        buckets, previous = step_buckets(run), -1
        assert len(buckets) <= MOST_BUCKETS
        for bucket in buckets:
            covered = [step for step in sent if previous < step <= bucket.step]
            rewards, previous = sum(step % 3 for step in covered), bucket.step
            assert (bucket.steps, bucket.passed, bucket.reward_sum) == (len(set(covered)), len(covered), rewards)
        assert previous == max(sent)
    # As a run that was stored before there were spans.
    SpanTally.objects.all().delete()
    buckets = step_buckets(run)
    assert (len(buckets), sum(bucket.passed for bucket in buckets)) == (MOST_BUCKETS, len(sent))


def test_a_metric_that_grows_step_by_step_leaves_few_points_outside_its_outline(owner):
    run = external_run(owner)
    for steps in (range(250), range(250, 257)):
        ingest(run.id, [{"kind": "metric", "step": step, "values": {"entropy": 1}} for step in steps])
        outline_live_runs()
    assert MetricOutline.objects.get().count == 257
