"""One long metric of twenty runs, thinned for one chart, at the usual size and at ten times that."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from html import unescape
from typing import Any

import psycopg

from benchmarks.console.bench import Bench
from benchmarks.console.chart import MLFLOW_POINTS
from benchmarks.console.result import Result
from benchmarks.console.timing import median_seconds

RUNS = 20
# Points in each run, and how often each answer is timed.
SIZES = {100_000: 9, 1_000_000: 3}
SPIKE = 40

# Both servers get the same noisy, rising curves, each with one spike, and each run's points lie together on the disk.
_POINTS = f"""
    SELECT step, CASE step WHEN %(count)s / 3 + %(number)s THEN {SPIKE}
        ELSE step::float8 / %(count)s + hashint4(step + %(number)s * %(count)s) / 2e10::float8 END AS value
    FROM generate_series(0, %(count)s - 1) AS step
"""
_SERIES = """
    INSERT INTO runs_metricseries (run_id, name, phase, count, ids_by_step) VALUES (%s, 'reward', '', 0, true)
    RETURNING id
"""
_OURS = f"""
    INSERT INTO runs_metricpoint (id, series_id, seq, step, value, wall_time)
    SELECT encode(int8send(%(owner)s::bigint) || int8send(step), 'hex')::uuid,
        %(owner)s, step + 1, step, value, 17e8 + step
    FROM ({_POINTS}) AS points
"""
_THEIRS = f"""
    INSERT INTO metrics (run_uuid, key, step, timestamp, value, is_nan)
    SELECT %(owner)s, 'reward', step, 1700000000000 + 1000::bigint * step, value, false FROM ({_POINTS}) AS points
"""
# The statements that drop, and that make again, a table's keys and its other indexes.
_INDEXES = """
    SELECT format('ALTER TABLE %%s DROP CONSTRAINT %%I', conrelid::regclass, conname),
        format('ALTER TABLE %%s ADD CONSTRAINT %%I %%s', conrelid::regclass, conname, pg_get_constraintdef(oid))
    FROM pg_constraint WHERE conrelid = %(table)s::regclass AND contype IN ('p', 'f')
    UNION ALL
    SELECT format('DROP INDEX %%s', indexrelid::regclass), pg_get_indexdef(indexrelid)
    FROM pg_index WHERE indrelid = %(table)s::regclass AND NOT indisprimary
"""


def measure(bench: Bench) -> Iterator[Result]:
    for count, repeats in SIZES.items():
        bench.reset()
        yield from _measure(bench, bench.size(count, least=2000), repeats)


def _measure(bench: Bench, count: int, repeats: int) -> Iterator[Result]:
    runs, experiment = [bench.api.launch(external=True)["id"] for _ in range(RUNS)], bench.mlflow.new_experiment()
    series = [row[0] for run in runs for row in bench.db.execute(_SERIES, [run])]
    _seed(bench.db, "runs_metricpoint", _OURS, series, count)
    # The reconciler now outlines them, as it does while a real run reports.
    bench.db.execute("UPDATE runs_metricseries SET count = %s", [count])
    mlflow_runs = [bench.mlflow.new_run(experiment) for _ in runs]
    _seed(bench.mlflow.db, "metrics", _THEIRS, mlflow_runs, count)
    bench.settle()
    answers: dict[str, Any] = {}

    def page() -> None:
        answers["page"] = bench.pages.get("/charts/", params={"run": runs}).text

    def api() -> None:
        answers["api"] = bench.api.get("metrics/", params={"run": runs, "name": "reward"}).content

    def mlflow() -> None:
        query: dict[str, Any] = {"run_ids": mlflow_runs, "metric_key": "reward", "max_results": MLFLOW_POINTS}
        path = "/ajax-api/2.0/mlflow/metrics/get-history-bulk-interval"
        answers["mlflow"] = bench.mlflow.api.get(path, params=query).content

    *ours, theirs = median_seconds(page, api, mlflow, repeats=repeats, warm_ups=1)
    sampled = [point["value"] for point in json.loads(answers["mlflow"])["metrics"]]
    assert len(sampled) == RUNS * MLFLOW_POINTS, f"MLflow gave {len(sampled)} points."
    drawn = json.loads(unescape(re.findall('data-chart="([^"]*)"', answers["page"])[0]))["series"]
    lines = {
        "whole page": [line["y"] for line in drawn],
        "API": [[point["value"] for point in line["points"]] for line in json.loads(answers["api"])["results"]],
    }
    against = f"MLflow ({sampled.count(SPIKE)} of {RUNS} spikes)"
    for (way, values), seconds in zip(lines.items(), ours, strict=True):
        assert [max(each) for each in values] == [SPIKE] * RUNS, f"The {way} lost a spike."
        work = f"Overlay of {RUNS} runs of {count:,} points with every spike, {way}"
        yield Result.faster(2, work, "ms", 1000 * seconds, against, 1000 * theirs)


def _seed(db: psycopg.Connection[Any], table: str, insert: str, owners: list[Any], count: int) -> None:
    with _without_indexes(db, table):
        for number, owner in enumerate(owners):
            psycopg.ClientCursor(db).execute(insert, {"owner": owner, "number": number, "count": count})


@contextmanager
def _without_indexes(db: psycopg.Connection[Any], table: str) -> Iterator[None]:
    """Making an index afterwards is several times faster than keeping it up, and leaves it at its most compact."""
    statements = db.execute(_INDEXES, {"table": table}).fetchall()
    with db.transaction():
        db.execute("SET LOCAL maintenance_work_mem = '1GB'")
        for drop, _ in statements:
            db.execute(drop)
        yield
        for _, make in statements:
            db.execute(make)
