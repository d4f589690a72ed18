"""Times stock GRPOTrainer and Heldout on each kind of work, one after the other, each in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.training.work import ROWS, SIZES, waiting
from recipes.compile import JOB_ENVIRONMENT, JobRequest
from scripts import install_harnesses
from scripts.steps import ROOT

Figures = dict[str, Any]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def read_arguments() -> argparse.Namespace:
    parser, rows = argparse.ArgumentParser(description=__doc__), [*ROWS, "waiting"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--steps", type=positive, help="default: each row's own")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--staleness", type=positive, default=4, help="max_staleness in the waiting row")
    parser.add_argument("--no-stock", action="store_true", help="time Heldout alone, which gives no ratio")
    return parser.parse_args()


def run_arm(label: str, request: JobRequest, stock_rows: int | None = None) -> Figures:
    # Ours runs as a worker runs it. Stock gets as many threads, with OpenMP's own way of waiting.
    settings = {name: value for name, value in JOB_ENVIRONMENT.items() if not (stock_rows and "OMP" in name)}
    # Given several GPUs, the trainer would multiply the batch.
    if devices := os.environ.get("CUDA_VISIBLE_DEVICES", "0" if Path("/dev/nvidiactl").exists() else ""):
        settings["CUDA_VISIBLE_DEVICES"] = devices.partition(",")[0]
    command = [sys.executable, "-m", "benchmarks.training.arm", request.model_dump_json()]
    command += [str(stock_rows)] if stock_rows else []
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | settings | {"PYTHONPATH": str(ROOT)}
        if status := subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=False).returncode:
            raise ChildProcessError(f"'{label}' ended with status {status}. -9 usually means too little memory.")
        figures: Figures = json.loads(Path(folder, "figures.json").read_text())
    sizes = f"{figures['tokens']:6,.0f} tokens/step {figures['peak_bytes'] / 1e9:6.2f} GB peak"
    print(f"  {label:<26} {figures['seconds']:7.2f} s/step {sizes}   {figures['hardware']}", flush=True)
    return figures


def against_stock(row: str, size: str, given: argparse.Namespace) -> str:
    work = ROWS[row]
    request = work.request(size, given.steps, given.seed)
    if request.recipe.harnesses:
        install_harnesses.main(request.recipe.harnesses.names)
    ours = run_arm("heldout", request)
    if given.no_stock:
        return f"{ours['seconds']:.2f} s a step"
    stock = run_arm("stock", request, work.stock_rows // (1 if size == "135m" else 2))
    speed, tokens = stock["seconds"] / ours["seconds"], ours["tokens"] / stock["tokens"]
    memory = ours["peak_bytes"] / stock["peak_bytes"]
    return f"{speed:.1f} times stock's speed, in {memory:.0%} of its memory, with {tokens:.0%} of its sampled tokens"


def while_waiting(size: str, given: argparse.Namespace) -> str:
    steps = given.steps or waiting(0).steps

    def seconds(wait: float, staleness: int) -> float:
        # A synchronous run has no pipeline to fill, so fewer steps give its rate.
        own_steps = steps if staleness else max(steps // 6, 1)
        request = waiting(wait).request(size, own_steps, given.seed, max_staleness=staleness)
        return float(run_arm(f"waits {wait:.2f} s, staleness {staleness}", request)["seconds"])

    computing = min(seconds(0, 0), seconds(0, given.staleness))
    ahead, synchronous = (computing / seconds(computing, staleness) for staleness in (given.staleness, 0))
    return (
        f"{ahead:.0%} of the rate with no waiting at a staleness of {given.staleness}; synchronous, {synchronous:.0%}"
    )


def main() -> int:
    given, results, status = read_arguments(), [], 0
    for size in given.sizes:
        # The vision row has a model of its own, whose language model has the smaller size.
        for row in (row for row in given.rows if row != "vision" or size == "135m"):
            print(f"{row}, {size}", flush=True)
            try:
                result = while_waiting(size, given) if row == "waiting" else against_stock(row, size, given)
            except ChildProcessError as error:
                result, status = f"unavailable: {error}", 1
            results.append(f"{row:<10} {size}  {result}")
    print("", *results, sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
