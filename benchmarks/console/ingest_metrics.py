"""Metric points, in batches as large as MLflow takes."""

import json
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.console.bench import Bench
from benchmarks.console.reporter import Batch, Reporter
from benchmarks.console.result import Result
from benchmarks.console.timing import median_seconds

POINTS = 1000
# Timed together, so that no median leaves out the thinning of a series, which only some batches pay for.
BATCHES_A_TURN = 21
TURNS = 7
# A trainer logs about ten numbers at each step. One is the console's worst case, as it checks each event for a repeat.
SHAPES = {"10 metrics a step": 10, "1 metric a step": 1}


def measure(bench: Bench) -> Iterator[Result]:
    for shape, names in SHAPES.items():
        ours, theirs = _rates(bench, names)
        yield Result.at_least(10, f"Ingest metric points, {shape}", "a second", ours, "MLflow", theirs)


def _rates(bench: Bench, names: int) -> list[float]:
    turn, chance, steps = range(bench.size(BATCHES_A_TURN)), random.Random(0), POINTS // names
    batches = [
        [_event(chance, step, names) for step in range(first, first + steps)]
        for first in range(0, (1 + TURNS) * len(turn) * steps, steps)
    ]
    reporter, run = Reporter(bench, batches), bench.mlflow.new_run(bench.mlflow.new_experiment())
    bodies = iter([_log_batch(run, batch) for batch in batches])

    def log() -> None:
        headers = {"Content-Type": "application/json"}
        bench.mlflow.api.post("/api/2.0/mlflow/runs/log-batch", data=next(bodies), headers=headers)

    def in_a_row(send: Callable[[], None]) -> None:
        for _ in turn:
            send()

    seconds = median_seconds(partial(in_a_row, reporter.send), partial(in_a_row, log), repeats=TURNS, warm_ups=1)
    ours = "SELECT count(*) FROM runs_metricpoint JOIN runs_metricseries s ON s.id = series_id WHERE run_id = %s"
    stored = [
        bench.db.execute(ours, [reporter.run]).fetchall()[0][0],
        bench.mlflow.db.execute("SELECT count(*) FROM metrics WHERE run_uuid = %s", [run]).fetchall()[0][0],
    ]
    if stored != [len(batches) * POINTS] * 2:
        raise RuntimeError(f"The console and MLflow stored {stored} points, not {len(batches) * POINTS:,} each.")
    return [len(turn) * POINTS / each for each in seconds]


def _event(chance: random.Random, step: int, names: int) -> dict[str, Any]:
    values = {f"train/metric_{number}": chance.gauss(1, 0.3) for number in range(names)}
    return {"kind": "metric", "phase": "training", "step": step, "values": values}


def _log_batch(run: str, batch: Batch) -> bytes:
    now = time.time_ns() // 10**6
    points = [
        {"key": name, "value": value, "timestamp": now, "step": event["step"]}
        for event in batch
        for name, value in event["values"].items()
    ]
    return json.dumps({"run_id": run, "metrics": points}).encode()
