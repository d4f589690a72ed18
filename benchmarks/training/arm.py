"""One timed job: `python -m benchmarks.training.arm REQUEST [STOCK_ROWS]`, in an empty folder, leaves figures.json."""

import json
import os
import resource
import shutil
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from trl import GRPOTrainer

from benchmarks.training import environment
from benchmarks.training.stock import StockSampler, train_stock
from benchmarks.training.work import ADAPTER
from recipes.compile import JobRequest
from training import job, loop, phases
from training.hardware import Hardware
from training.launch import Place
from training.session import Session

Figures = dict[str, Any]


class Trained(Exception):
    """Ends the job before it scores anything."""


def faster_format(hardware: Hardware) -> torch.dtype:
    def seconds(dtype: torch.dtype) -> float:
        size, times = 8192 if hardware.device == "cuda" else 1024, []
        matrix = torch.ones(size, size, dtype=dtype, device=hardware.device)
        for _ in range(4):
            began = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            times.append(time.perf_counter() - began)
        return min(times)

    return min((torch.float32, torch.bfloat16), key=seconds)


def install_adapter(site: Path) -> None:
    (metadata := site / f"{ADAPTER}-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {ADAPTER}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[heldout.environments]\n{ADAPTER} = benchmark_tasks:Adapter\n")
    shutil.copy(environment.__file__, site / "benchmark_tasks.py")


def measure(request: JobRequest, stock_rows: int | None = None) -> Figures:
    """Runs the real job up to the end of its training, with no baseline. With `stock_rows`, TRL does the training."""
    figures: Figures = {}
    sampler, train, steps = StockSampler(), GRPOTrainer.train, request.settings.steps

    def timed(*arguments: Any, **options: Any) -> None:
        began = time.perf_counter()
        train(*arguments, **options)
        figures["seconds"] = (time.perf_counter() - began - sampler.uncounted_seconds) / steps

    def run_training(session: Session) -> None:
        hardware = session.policy.hardware
        if stock_rows:
            tokens = train_stock(session, sampler, stock_rows) / steps
        else:
            lengths = [step["completion_length"] for step in loop.run_training(session)]
            tokens = sum(lengths) / steps * session.recipe.trainer.attempts_per_step
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if hardware.device == "cuda" else resident
        figures.update(hardware=str(hardware), dtype=hardware.dtype_name, tokens=tokens, peak_bytes=peak)
        raise Trained

    install_adapter(site := Path("site").resolve())
    with ExitStack() as patched, suppress(Trained):
        changes: dict[str, Any] = {"run_baseline": lambda _: None, "run_training": run_training}
        if stock_rows:
            hardware = phases.claim_hardware()
            hardware = replace(hardware, dtype=faster_format(hardware))
            changes |= {"claim_hardware": lambda *_: hardware, "open_sampler": lambda *_: sampler}
        patched.enter_context(patch.multiple(phases, **changes))
        patched.enter_context(patch.object(GRPOTrainer, "train", timed))
        patched.enter_context(patch.object(sys, "path", [*sys.path, str(site)]))
        variables = {"HELDOUT_RUN_ID": "benchmark", "HELDOUT_EVENTS": str(Path("events").resolve())}
        patched.enter_context(patch.dict(os.environ, variables))
        job.run_job(request, Place())
    return figures


if __name__ == "__main__":
    measured = measure(JobRequest.model_validate_json(sys.argv[1]), *map(int, sys.argv[2:]))
    Path("figures.json").write_text(json.dumps(measured))
