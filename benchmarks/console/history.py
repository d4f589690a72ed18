"""A team's past runs, stored in both servers with the same names, statuses, tags, configuration and metrics."""

import random
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from benchmarks.console.bench import Bench
from benchmarks.console.seeding import copy_row, copy_runs
from runs.protocol.vocabulary import MAIN_PHASES, Phase

# The console's word, and MLflow's.
_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_TAGS = {
    "purpose": ["sweep", "ablation"],
    "project": ["reasoning", "agents", "tools", "safety"],
    "hardware": ["a100", "h100", "l4"],
}
_LABELS = {
    "model_label": ["Qwen/Qwen3-0.6B", "Qwen/Qwen3-4B", "HuggingFaceTB/SmolLM2-135M-Instruct"],
    "environment_label": ["arithmetic", "countdown", "wordle", "gsm8k"],
    "algorithm_label": ["GRPO", "PPO", "RLOO"],
}
_CONFIG: dict[str, list[Any]] = {
    # MLflow sorts parameters as text, which for these is their order as numbers.
    "learning_rate": [round(0.0001 + index * 0.00001, 5) for index in range(90)],
    "seed": list(range(10)),
    "batch_size": [16, 32, 64],
    "group_size": [4, 8, 16],
    "steps": [200, 500, 1000],
    "warmup_steps": [0, 10, 50],
    "schedule": ["constant", "cosine", "linear"],
    "optimizer": ["adamw"],
    "weight_decay": [0.0, 0.01],
    "max_grad_norm": [1.0],
    "kl_coefficient": [0.0, 0.01, 0.04],
    "clip_range": [0.2, 0.28],
    "temperature": [0.7, 1.0],
    "top_p": [0.95, 1.0],
    "max_prompt_tokens": [512, 1024],
    "max_completion_tokens": [256, 1024, 4096],
    "lora_rank": [8, 16, 64],
    "lora_alpha": [16, 32],
    "precision": ["bfloat16"],
    "gradient_checkpointing": [True, False],
}
_METRICS = ["loss", "reward", "reward_std", "kl", "entropy", "grad_norm", "completion_length", "tokens_per_second"]
_MLFLOW_RUN = "run_uuid, experiment_id, name, status, lifecycle_stage, user_id, start_time, end_time, artifact_uri"
_TASKS = 200
_TALLIES = """
    INSERT INTO runs_phasetally
        (run_id, phase, passed, failed, scored, errors, in_progress, rewarded, reward_sum, first_at, last_at)
    SELECT run, phase, passed, failed, scored, errors, in_progress, rewarded, reward_sum, first_at, last_at
    FROM unnest(%s::uuid[]) AS run, runs_phasetally WHERE run_id = %s
"""


@dataclass(frozen=True)
class PastRun:
    name: str
    status: str
    began: datetime
    tags: dict[str, str]
    labels: dict[str, str]
    config: dict[str, Any]
    metrics: dict[str, float]


def make_history(count: int) -> list[PastRun]:
    chance, now = random.Random(0), datetime.now(UTC)

    def one_of_each(choices: dict[str, list[Any]]) -> dict[str, Any]:
        return {key: chance.choice(values) for key, values in choices.items()}

    return [
        PastRun(
            name=f"experiment-{number}",
            status=chance.choices(list(_STATUSES), weights=[8, 1, 1])[0],
            began=now - timedelta(hours=count - number),
            tags=one_of_each(_TAGS),
            labels=one_of_each(_LABELS),
            config=one_of_each(_CONFIG),
            metrics={name: chance.random() for name in _METRICS},
        )
        for number in range(count)
    ]


def seed_console(bench: Bench, history: list[PastRun]) -> None:
    """Every run also has what a list shows and MLflow has no place for: three phases' counts, and a comparison."""
    model = _compared_run(bench)
    runs = copy_runs(bench, model, [_columns(run) for run in history])
    copy_row(bench, "runs_evidence", "run_id", model, [{"run_id": run} for run in runs])
    bench.db.execute(_TALLIES, [runs, model])
    with bench.db.cursor().copy("COPY runs_metricseries (run_id, name, phase, count, last_value) FROM STDIN") as copy:
        for run_id, run in zip(runs, history, strict=True):
            for name, value in run.metrics.items():
                copy.write_row((run_id, name, "", 1, value))


def _compared_run(bench: Bench) -> str:
    run = bench.api.launch(external=True)["id"]
    events = [
        {
            "kind": "task_completed",
            "phase": phase,
            "task_id": f"train-{task}" if phase == Phase.TRAINING else f"held-out-{task}",
            "outcome": "passed" if task % 4 <= place else "failed",
            "reward": float(task % 4 <= place),
        }
        for place, phase in enumerate(MAIN_PHASES)
        for task in range(_TASKS)
    ]
    bench.api.post(f"runs/{run}/events/", json=events).raise_for_status()
    verdict = bench.api.post(f"runs/{run}/finish/", json={"status": "succeeded"}).json()["verdict"]
    assert verdict == "improved", f"The model run's verdict is {verdict}."
    return run


def _columns(run: PastRun) -> dict[str, Any]:
    described = {"name": run.name, "tags": list(run.tags.values()), "config": run.config, **run.labels}
    request = {"external": True, **described}
    return described | {"request": request, "status": run.status, "created_at": run.began.isoformat()}


def seed_mlflow(bench: Bench, history: list[PastRun]) -> str:
    """Returns the experiment's id."""
    experiment = bench.mlflow.new_experiment()
    runs, tags, params, metrics = [], [], [], []
    for run in history:
        key, began = uuid.uuid4().hex, int(1000 * run.began.timestamp())
        place = f"mlflow-artifacts:/{experiment}/{key}/artifacts"
        runs.append(
            (key, experiment, run.name, _STATUSES[run.status], "active", "admin", began, began + 600_000, place)
        )
        tags += [(key, *tag) for tag in {"mlflow.runName": run.name, **run.tags, **run.labels}.items()]
        params += [(key, name, str(value)) for name, value in run.config.items()]
        metrics += [(key, name, value, began, 0, False) for name, value in run.metrics.items()]
    tables: dict[str, list[Any]] = {
        f"runs ({_MLFLOW_RUN})": runs,
        "tags (run_uuid, key, value)": tags,
        "params (run_uuid, key, value)": params,
        "latest_metrics (run_uuid, key, value, timestamp, step, is_nan)": metrics,
    }
    for table, rows in tables.items():
        with bench.mlflow.db.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    return experiment
