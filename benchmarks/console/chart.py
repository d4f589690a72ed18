"""One long metric, thinned for its chart."""

import json
import random
import re
from collections.abc import Iterator
from html import unescape
from typing import Any

from benchmarks.console.bench import Bench
from benchmarks.console.result import Result
from benchmarks.console.timing import median_seconds

POINTS = 100_000
SPIKES = 10
BATCH = 1000
# What MLflow's own charts ask for. Both of the console's answers hold more.
MLFLOW_POINTS = 320


def measure(bench: Bench) -> Iterator[Result]:
    values, spikes = _loss(bench.size(POINTS, least=2000))
    run, mlflow_run = _seed_console(bench, values), _seed_mlflow(bench, values)
    bench.settle()

    def page() -> str:
        return bench.pages.get(f"/runs/{run}/metrics/").text

    def api() -> bytes:
        return bench.api.get(f"runs/{run}/metrics/", params={"name": "loss"}).content

    def mlflow() -> bytes:
        query = f"run_ids={mlflow_run}&metric_key=loss&max_results={MLFLOW_POINTS}"
        return bench.mlflow.api.get(f"/ajax-api/2.0/mlflow/metrics/get-history-bulk-interval?{query}").content

    *ours, theirs = median_seconds(page, api, mlflow)
    (drawn,) = json.loads(unescape(re.findall('data-chart="([^"]*)"', page())[0]))["series"]
    listed = {point["step"]: point["value"] for point in json.loads(api())["results"][0]["points"]}
    sampled = {int(point["step"]): point["value"] for point in json.loads(mlflow())["metrics"]}
    assert len(sampled) == MLFLOW_POINTS, f"MLflow gave {len(sampled)} points."
    against = f"MLflow ({len(spikes.items() & sampled.items())} of {SPIKES} spikes)"
    answers = {"whole page": dict(zip(drawn["x"], drawn["y"], strict=True)), "API": listed}
    for (way, points), seconds in zip(answers.items(), ours, strict=True):
        assert spikes.items() <= points.items(), f"The {way} lost a spike."
        work = f"Chart of {len(values):,} points with all {SPIKES} spikes, {way}"
        yield Result.faster(1, work, "ms", 1000 * seconds, against, 1000 * theirs)


def _loss(count: int) -> tuple[list[float], dict[int, float]]:
    """A noisy, falling curve, and its single steps that are far above or below it, one in each tenth."""
    chance, width = random.Random(0), count // SPIKES
    values = [2 / (1 + 9 * step / count) + chance.gauss(0, 0.05) for step in range(count)]
    spikes = {index * width + chance.randrange(width): 40.0 if index % 2 else -40.0 for index in range(SPIKES)}
    return [spikes.get(step, value) for step, value in enumerate(values)], spikes


def _seed_console(bench: Bench, values: list[float]) -> str:
    """Through the API, so that whatever a chart reads was kept by the code that keeps it for a real run."""
    run = bench.api.launch(external=True)["id"]
    events: list[Any] = [
        {"kind": "metric", "step": step, "values": {"loss": value}} for step, value in enumerate(values)
    ]
    for start in range(0, len(events), BATCH):
        bench.api.post(f"runs/{run}/events/", json=events[start : start + BATCH]).raise_for_status()
    return run


def _seed_mlflow(bench: Bench, values: list[float]) -> str:
    run = bench.mlflow.new_run(bench.mlflow.new_experiment())
    with bench.mlflow.db.cursor().copy(
        "COPY metrics (run_uuid, key, step, timestamp, value, is_nan) FROM STDIN"
    ) as copy:
        for step, value in enumerate(values):
            copy.write_row((run, "loss", step, 1_700_000_000_000 + 1000 * step, value, False))
    return run
