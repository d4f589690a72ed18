"""The training benchmark is built from the job's parts, and must keep up with them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import training_arm
from recipes.compile import JobRequest, Settings
from tests.training.guessing import guessing_recipe
from tests.training.tiny import CPU


@pytest.mark.parametrize("arm", ["stock", "heldout"])
def test_each_arm_trains_and_gives_its_figures(arm, tiny_hub, guessing, tmp_path, monkeypatch):
    monkeypatch.setattr(training_arm, "claim_hardware", lambda: CPU)
    monkeypatch.setattr(training_arm, "ceiling", lambda *_: 1.0)
    monkeypatch.setenv("HELDOUT_EVENTS", str(tmp_path / "events.jsonl"))
    # Every attempt passes, so the count must be that of the held-out tasks, without the training attempts.
    recipe = guessing_recipe(fault="lax")
    request = JobRequest(recipe=recipe, mode="train_and_compare", settings=Settings(tasks=2, steps=1, seed=0))
    training_arm.main(arm, request, tmp_path)
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["seconds"] > 0
    assert figures["passed"] == 2
    assert arm == "stock" or figures["flops"] > 0


def test_the_overhead_benchmark_starts_as_a_script():
    script = Path(training_arm.__file__).with_name("overhead.py")
    subprocess.run([sys.executable, script, "--help"], check=True, capture_output=True)
