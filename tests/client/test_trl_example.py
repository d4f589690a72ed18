import shutil
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT

OWN_LOGGERS = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_TRACKING_URI": "./mlruns",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


@pytest.mark.slow
def test_a_stock_trl_script_ends_in_a_comparison_and_keeps_its_own_loggers(shell, stack):
    for script in (ROOT / "examples/train_grpo.py", Path(__file__).with_name("tiny_trl.py")):
        shutil.copy(script, shell.folder)
    options = [f"--env={name}={value}" for name, value in OWN_LOGGERS.items()]
    options += [f"--output={pattern}" for pattern in ("trained/**", "tiny/**", "mlruns", "wandb/offline-*/*.wandb")]
    command = [sys.executable, "tiny_trl.py", "--steps", "2", "--tasks", "8", "--report-to", "wandb", "mlflow"]
    run = shell.json("run", "--spending-limit", "1", *options, "--", *command)
    comparison = stack.api.comparison(run, timeout=500)
    run = stack.api.run(run)
    assert run["status"] == "succeeded", stack.api.log(run)
    assert (comparison["pairs"], comparison["missing"], comparison["trust"]) == (8, 0, "self_reported")
    assert {name: tally["attempts"] for name, tally in run["phases"].items()} == {
        "baseline": 8,
        "training": 64,
        "evaluation": 8,
    }
    assert (run["events"]["duplicates"], run["events"]["rejected"]) == (0, 0)

    shell.heldout("pull", run["id"], "-o", "out")
    pulled = shell.folder / "out"
    weights = ["--base", f"run:{run['id'][:8]}/tiny", "--candidate", "out/trained"]
    options = ["--environment", "arithmetic-135m", "--tasks", "8", "--spending-limit", "1", "--follow"]
    comparison = shell.json("evaluate", *weights, *options)["comparison"]
    assert (comparison["verdict"], comparison["trust"], comparison["pairs"]) == ("inconclusive", "verified", 8)
    assert "training_data_unchecked" in comparison["warning_codes"]

    [ours] = [
        each for each in stack.api.rows(f"runs/{run['id']}/metrics/", name="entropy") if each["phase"] == "training"
    ]
    [theirs] = pulled.glob("mlruns/*/*/metrics/entropy")
    in_mlflow = [line.split()[1:] for line in theirs.read_text().splitlines()]
    assert [(int(step), float(value)) for value, step in in_mlflow] == [(p["step"], p["value"]) for p in ours["points"]]
    [in_wandb] = pulled.glob("wandb/*/*.wandb")
    assert in_wandb.read_bytes().count(b"train/entropy") >= len(in_mlflow) == 2
