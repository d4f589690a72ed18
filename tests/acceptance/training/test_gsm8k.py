"""GSM8K's own files, with no flags and no settings, and the real 135M model. Run with `-s` to see the figures."""

import json
import os
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from recipes.definition import Model
from training.download import download_model

# A step samples 32 replies of hundreds of tokens, which takes minutes on a CPU.
HOURS = 3 * 3600
TASKS, STEPS = 64, 4
FOLDER = os.environ.get("HELDOUT_TEST_GSM8K")

pytestmark = [
    pytest.mark.skipif(
        not FOLDER, reason="Name a folder with GSM8K's train.jsonl and test.jsonl in HELDOUT_TEST_GSM8K."
    ),
    pytest.mark.timeout(2 * HOURS),
]


def share_that_fits(recipe, file):
    tokenizer = AutoTokenizer.from_pretrained(download_model(Model(**recipe["model"])))
    solutions = [json.loads(line)["answer"] for line in file.read_text().splitlines()]
    return sum(len(ids) < recipe["prompt"]["max_new_tokens"] for ids in tokenizer(solutions).input_ids) / len(solutions)


def test_gsm8k_reaches_a_verified_comparison_with_room_to_reason(start_stack):
    stack, files = start_stack(), [Path(FOLDER, name).resolve() for name in ("train.jsonl", "test.jsonl")]
    api, uploaded = stack.api, stack.heldout("tasks", "upload", "--json", *files)
    assert uploaded.returncode == 0, uploaded.stderr
    task_set = json.loads(uploaded.stdout)
    assert task_set["splits"]["held_out"] == 1319

    recipe = api.post("recipes/", json={"id": "gsm8k", "environment": {"task_set": task_set["id"]}}).json()
    fitting = {file.name: share_that_fits(recipe, file) for file in files}
    print(f"\n{recipe['prompt']}\nReference solutions that fit: {fitting}")
    assert min(fitting.values()) >= 0.99

    api.comparison(api.post("recipes/gsm8k/qualify/").json(), HOURS)
    recipe = api.read("recipes/gsm8k/")
    assert recipe["available"], recipe["unavailable_reason"]
    print(*(f"{check['name']}: {check['detail']}" for check in recipe["qualification"]["checks"]), sep="\n")

    run = api.launch(recipe="gsm8k", settings={"tasks": TASKS, "steps": STEPS}, spending_limit="10")
    comparison = api.comparison(run, HOURS)
    baseline = api.rows(f"runs/{run['id']}/attempts/", phase="baseline")
    cut_off = sum(attempt["grading"]["truncated"] for attempt in baseline)
    print(f"Baseline replies cut off: {cut_off} of {len(baseline)} ({cut_off / len(baseline):.0%})")
    print(comparison["verdict"], comparison["summary"], *comparison["warnings"], f"Cost: ${api.run(run)['cost']}")
    assert (comparison["trust"], comparison["pairs"]) == ("verified", TASKS)
    assert 2 * cut_off < len(baseline)
