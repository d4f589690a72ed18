"""Attempts with their traces: over HTTP to the console, and over OTLP to MLflow."""

import os
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import psycopg
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.console import samples
from benchmarks.console.bench import Bench
from benchmarks.console.reporter import Batch, Reporter
from benchmarks.console.result import Result
from benchmarks.console.timing import median_seconds

# What an OpenTelemetry exporter sends at once by default.
BATCH = 512
BATCHES = 20
WARM_UPS = 2
WORK = "Ingest attempts with 2 KB traces"


def measure(bench: Bench) -> Iterator[Result]:
    repeats, source = bench.size(BATCHES, least=2), samples.attempts()
    batches = [list(islice(source, BATCH)) for _ in range(WARM_UPS + repeats)]
    reporter = Reporter(bench, batches)
    seconds = median_seconds(reporter.send, _Exporter(bench, batches).send, repeats=repeats, warm_ups=WARM_UPS)
    _check(bench, reporter.run, len(batches) * BATCH)
    ours, mlflow = (BATCH / each for each in seconds)
    yield Result.at_least(20, WORK, "a second", ours, "MLflow", mlflow)


class _Exporter:
    """One trace of one span for each attempt. It is not linked to a run, which MLflow does for at most 100 at once."""

    def __init__(self, bench: Bench, batches: list[Batch]) -> None:
        self._api = bench.mlflow.api
        experiment = bench.mlflow.new_experiment()
        self._headers = {"Content-Type": "application/x-protobuf", "x-mlflow-experiment-id": experiment}
        self._bodies = iter([_otlp(batch) for batch in batches])

    def send(self) -> None:
        self._api.post("/v1/traces", data=next(self._bodies), headers=self._headers)


def _otlp(batch: Batch) -> bytes:
    request, now = ExportTraceServiceRequest(), time.time_ns()
    spans = request.resource_spans.add().scope_spans.add().spans
    for attempt in batch:
        span = spans.add(trace_id=os.urandom(16), span_id=os.urandom(8), name="attempt")
        span.start_time_unix_nano, span.end_time_unix_nano = now - int(attempt["duration_ms"] * 1e6), now
        span.status.code = span.status.STATUS_CODE_OK
        for name, field in (("mlflow.spanInputs", "input"), ("mlflow.spanOutputs", "output"), ("outcome", "outcome")):
            span.attributes.add(key=name).value.string_value = attempt[field]
    return request.SerializeToString()


def _check(bench: Bench, run: str, sent: int) -> None:
    text = "octet_length(content ->> 'input') + octet_length(content ->> 'output') > 2000"
    stored = {
        "the console's roll-up": (bench.api.run(run)["phases"]["training"]["attempts"], sent),
        "the console's traces": (_count(bench.db, f"runs_trace WHERE {text}"), sent),
        "MLflow's spans": (_count(bench.mlflow.db, "spans WHERE octet_length(content) > 2000"), sent),
    }
    for what, (found, expected) in stored.items():
        if found != expected:
            raise RuntimeError(f"Found {found:,} in {what}, not {expected:,}.")


def _count(database: psycopg.Connection[Any], rows: str) -> int:
    return database.execute(f"SELECT count(*) FROM {rows}").fetchall()[0][0]
