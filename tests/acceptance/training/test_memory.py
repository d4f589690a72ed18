"""The review's estimate against the peak that a qualification of the real model reaches. `-s` shows figures."""

import json
import os
import subprocess
import sys

import pytest

from recipes.compile import JOB_COMMAND, JOB_ENVIRONMENT
from recipes.memory import GIB, Machine, Shape, Workload, longest_sequence
from recipes.runtime import worker_labels
from tests.training.conftest import real_model_folder  # noqa: F401
from tests.training.jobs import request_for
from tests.training.tiny import tiny_recipe


# 1,450 tokens are about the most that run with no gradient checkpointing.
@pytest.mark.parametrize(("method", "tokens"), [("lora", 1450), ("full", 1450), ("qlora", 1450), ("lora", 3000)])
def test_the_estimate_covers_the_peak_and_is_near_it(method, tokens, real_model_folder, tmp_path):  # noqa: F811
    recipe = tiny_recipe(tokens, method=method, lora_rank=16, prompts_per_step=1, samples_per_prompt=2, temperature=0.1)
    recipe = recipe.model_copy(update={"prompt": recipe.prompt.model_copy(update={"system": "Answer briefly."})})
    (tmp_path / "spec").write_text(request_for(recipe, qualification=True, tasks=1, steps=1).model_dump_json())
    files = {f"HELDOUT_{name.upper()}": str(tmp_path / name) for name in ("spec", "events")}
    variables = os.environ | JOB_ENVIRONMENT | files | {"HELDOUT_RUN_ID": "run", "CUDA_VISIBLE_DEVICES": ""}
    job = subprocess.Popen([sys.executable, *JOB_COMMAND[1:]], env=variables, cwd=tmp_path)
    _, job.returncode, usage = os.wait4(job.pid, 0)
    assert job.returncode == 0
    shape, dtype = Shape.of(json.loads((real_model_folder / "config.json").read_text())), worker_labels()["dtype"]
    machine = Machine(16 * GIB, False, False, 2 if dtype == "bfloat16" else 4)
    peak, estimate = 1024 * usage.ru_maxrss, Workload(shape, recipe, longest_sequence(recipe, None)).needed(machine)
    print(f"\n{method}, {dtype}, {tokens} tokens: peak {peak / GIB:.2f} GiB, estimate {estimate / GIB:.2f} GiB")
    # The estimate for long rows also allows for shorter ones, which take more because they are not checkpointed.
    assert peak <= estimate < (1.5 if tokens < 1500 else 2.5) * peak
