"""A long metric is thinned ahead of time. What a chart shows must not depend on how."""

import math
import random

import pytest

from runs.actions.ingest import ingest, metrics
from runs.models import MetricOutline, MetricPoint
from runs.protocol.text import json_number
from tests.evidence.builders import exported, imported
from tests.pages.reading import address, text_of
from tests.support.runs import external_run


def report(run, values, batch=1000, name="loss"):
    events = [{"kind": "metric", "step": 2**62 + n, "values": {name: json_number(v)}} for n, v in enumerate(values)]
    for start in range(0, len(events), batch):
        ingest(run.id, events[start : start + batch])
        metrics.outline_live_runs()


@pytest.fixture
def run(owner):
    return external_run(owner)


@pytest.fixture
def read(api, owner, run):
    client = api(owner)
    return lambda: [series["points"] for series in client.get(f"/api/v1/runs/{run.id}/metrics/").json()["results"]]


@pytest.mark.parametrize(("count", "batch"), [(4097, 4097), (7984, 999), (4500, 700)])
def test_an_outline_gives_what_every_point_would_and_so_does_that_of_an_upgrade(run, read, count, batch):
    chance = random.Random(count)
    values = [chance.randrange(20) for _ in range(count)]
    spikes = {100: 99, 200: -99, 300: math.nan, 400: math.inf, 500: -math.inf, count - 30: 98}
    report(run, [spikes.get(place, value) for place, value in enumerate(values)], batch)
    (points,) = read()
    kept = {point["step"] - 2**62: point["value"] for point in points}
    assert 500 <= len(points) <= 1000
    assert {place: json_number(value) for place, value in spikes.items()}.items() <= kept.items()
    assert (kept[0], kept[count - 1]) == (values[0], values[-1])
    assert MetricOutline.objects.all().delete()[0] == 1
    assert read() == [points]
    metrics.outline_all_runs()
    assert MetricOutline.objects.get().count == count
    assert read() == [points]


def test_a_chart_reads_no_point_that_its_outline_covers(run, read):
    report(run, range(4200))
    before = read()
    MetricPoint.objects.filter(seq__lte=4000).delete()
    assert read() == before


def test_a_flood_is_outlined_without_the_reconciler(run, monkeypatch):
    monkeypatch.setattr(metrics, "OUTLINE_EVERY", 300)
    for steps in (range(299), range(299, 310), range(310, 599)):
        ingest(run.id, [{"kind": "metric", "step": step, "values": {"loss": 1}} for step in steps])
    assert MetricOutline.objects.get().count == 310


def test_a_run_that_ends_or_is_imported_is_outlined_at_once(api, owner, run):
    client = api(owner)
    ingest(run.id, [{"kind": "metric", "step": step, "values": {"loss": step}} for step in range(300)])
    client.post(f"/api/v1/runs/{run.id}/finish/", {"status": "succeeded"}, format="json")
    assert imported(client, exported(client, run)).status_code == 201
    assert [each.count for each in MetricOutline.objects.all()] == [300, 300]


def test_a_thinned_chart_names_the_latest_value_and_not_a_spike_before_it(run, web, owner):
    report(run, [*[1] * 500, 90, -90, 12.5])
    assert "loss 12.5 Thinned to its highs and lows." in text_of(web(owner).get(address("run-metrics", run)))


def test_the_api_makes_as_many_queries_for_many_series_as_for_one(run, read, django_assert_max_num_queries):
    for name in "abcdef":
        report(run, [1, 2], name=name)
    with django_assert_max_num_queries(6):
        assert [len(points) for points in read()] == [2] * 6
