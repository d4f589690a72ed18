"""The first page of a long list of runs, filtered by status and tag and sorted by a configuration value."""

import json
import re
from collections.abc import Iterator
from typing import Any

from benchmarks.console.bench import Bench
from benchmarks.console.history import make_history, seed_console, seed_mlflow
from benchmarks.console.result import Result
from benchmarks.console.timing import median_seconds

RUNS = 2000
# The page's size, which the two APIs are asked for too.
ROWS = 50
QUERY = {"status": "succeeded", "tag": "sweep", "sort": "-config.learning_rate"}
MLFLOW_QUERY: dict[str, Any] = {
    "filter": "attributes.status = 'FINISHED' AND tags.purpose = 'sweep'",
    "order_by": ["params.learning_rate DESC", "attributes.start_time DESC"],
    "run_view_type": "ACTIVE_ONLY",
    "max_results": ROWS,
}


def measure(bench: Bench) -> Iterator[Result]:
    history = make_history(bench.size(RUNS, least=4 * ROWS))
    seed_console(bench, history)
    search = {"experiment_ids": [seed_mlflow(bench, history)], **MLFLOW_QUERY}
    bench.settle()

    def page() -> str:
        return bench.pages.get("/runs/", params=QUERY).text

    def api() -> bytes:
        return bench.api.get("runs/", params={**QUERY, "limit": str(ROWS)}).content

    def mlflow() -> bytes:
        return bench.mlflow.api.post("/ajax-api/2.0/mlflow/runs/search", json=search).content

    *ours, theirs = median_seconds(page, api, mlflow)
    found = [run["info"]["run_name"] for run in json.loads(mlflow())["runs"]]
    assert len(found) == ROWS, f"MLflow found {len(found)} runs."
    answers = {
        "whole page": re.findall("data-row [^>]*>([^<]*)<", page()),
        "API": [run["name"] for run in json.loads(api())["results"]],
    }
    for (way, names), seconds in zip(answers.items(), ours, strict=True):
        assert names == found, f"The {way} and MLflow differ in their runs or their order."
        work = f"{ROWS} of {len(history):,} runs, filtered and sorted, {way}"
        yield Result.faster(1, work, "ms", 1000 * seconds, "MLflow", 1000 * theirs)
