"""Metric points, in batches as large as MLflow takes, and in those that Heldout's client makes of a backlog."""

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
from heldout.api import BATCH_EVENTS

POINTS = 1000
# Timed together, so that no median leaves out a cost that only some batches pay.
BATCHES_A_TURN = 21
TURNS = 7
# A trainer logs about ten numbers at each step. One is the console's worst case, as it checks each event for a repeat.
SHAPES = {"10 metrics a step": 10, "1 metric a step": 1}


def measure(bench: Bench) -> Iterator[Result]:
    for shape, names in SHAPES.items():
        *ours, theirs = _rates(bench, names)
        for batching, rate in zip(("MLflow's", "the client's"), ours, strict=True):
            work = f"Ingest metric points, {shape}, in {batching} batches"
            yield Result.at_least(1, work, "a second", rate, "MLflow", theirs)


def _rates(bench: Bench, names: int) -> list[float]:
    turn, chance, steps = range(bench.size(BATCHES_A_TURN)), random.Random(0), POINTS // names
    batches = [
        [_event(chance, step, names) for step in range(first, first + steps)]
        for first in range(0, (1 + TURNS) * len(turn) * steps, steps)
    ]
    backlogs = [_regrouped(batches[first : first + len(turn)]) for first in range(0, len(batches), len(turn))]
    reporter, sender = Reporter(bench, batches), Reporter(bench, [batch for each in backlogs for batch in each])
    run = bench.mlflow.new_run(bench.mlflow.new_experiment())
    bodies = iter([_log_batch(run, batch) for batch in batches])

    def log() -> None:
        headers = {"Content-Type": "application/json"}
        bench.mlflow.api.post("/api/2.0/mlflow/runs/log-batch", data=next(bodies), headers=headers)

    turns = [(reporter.send, len(turn)), (sender.send, len(backlogs[0])), (log, len(turn))]
    seconds = median_seconds(*(partial(_in_a_row, *each) for each in turns), repeats=TURNS, warm_ups=1)
    ours = "SELECT count(*) FROM runs_metricpoint JOIN runs_metricseries s ON s.id = series_id WHERE run_id = %s"
    stored = [
        *(bench.db.execute(ours, [each.run]).fetchall()[0][0] for each in (reporter, sender)),
        bench.mlflow.db.execute("SELECT count(*) FROM metrics WHERE run_uuid = %s", [run]).fetchall()[0][0],
    ]
    if stored != [len(batches) * POINTS] * len(turns):
        raise RuntimeError(f"The console and MLflow stored {stored} points, not {len(batches) * POINTS:,} each.")
    return [len(turn) * POINTS / each for each in seconds]


def _in_a_row(send: Callable[[], None], times: int) -> None:
    for _ in range(times):
        send()


def _regrouped(batches: list[Batch]) -> list[Batch]:
    events = [event for batch in batches for event in batch]
    return [events[first : first + BATCH_EVENTS] for first in range(0, len(events), BATCH_EVENTS)]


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
