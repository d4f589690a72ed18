"""Stock GRPOTrainer against Heldout's training, each in a process of its own. docs/performance.md gives the method."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from recipes.compile import JOB_ENVIRONMENT, JobRequest, Settings
from recipes.definition import all_recipes

ARM_PROGRAM = Path(__file__).with_name("training_arm.py")

Figures = dict[str, Any]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def read_arguments() -> JobRequest:
    # The stock arm plays one turn, with no tools.
    recipes = {recipe.id: recipe for recipe in all_recipes() if recipe.environment.adapter == "reasoning_gym"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", choices=recipes, default="arithmetic-135m")
    parser.add_argument("--steps", type=positive, help="training steps (default: the recipe's)")
    parser.add_argument("--tasks", type=positive, help="held-out tasks to score (default: the recipe's)")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    recipe = recipes[given.recipe]
    size = {"tasks": given.tasks or recipe.defaults.tasks, "steps": given.steps or recipe.defaults.steps}
    return JobRequest(recipe=recipe, mode="train_and_compare", settings=Settings(**size, seed=given.seed))


def run_arm(arm: str, request: JobRequest) -> Figures:
    # Ours runs as a worker runs it. Stock gets as many threads, with OpenMP's own way of waiting.
    settings = {name: value for name, value in JOB_ENVIRONMENT.items() if arm == "heldout" or "OMP" not in name}
    # A job sees one GPU. Given several, the trainer would multiply the batch.
    settings["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(ARM_PROGRAM), arm, request.model_dump_json(), folder]
        environment = os.environ | settings | {"HELDOUT_EVENTS": f"{folder}/events.jsonl"}
        if status := subprocess.run(command, env=environment, stdout=sys.stderr, check=False).returncode:
            sys.exit(f"The arm '{arm}' ended with status {status}. Status -9 usually means too little memory.")
        return json.loads(Path(folder, "figures.json").read_text())


def show(arm: str, figures: Figures, tasks: int) -> None:
    print(
        f"{arm:<8} {figures['dtype']:<9} {figures['seconds']:7.2f} s/step {figures['cpu_seconds']:7.2f} "
        f"CPU s/step {figures['peak_bytes'] / 1e9:6.2f} GB peak   {figures['passed']} of {tasks} held-out tasks passed",
        flush=True,
    )


def show_ceiling(ours: Figures) -> None:
    ceilings = ", ".join(f"{flops / 1e9:.0f} GFLOP/s in {dtype}" for dtype, flops in ours["ceilings"].items())
    print(f"{ours['hardware']}. Matrix-multiply ceiling: {ceilings}. Stock takes the faster format.")
    if ours["flops"] is None:
        print("share of the ceiling: unavailable, because this sampler's work is not counted")
    else:
        share = ours["flops"] / ours["seconds"] / ours["ceilings"][ours["dtype"]]
        print(f"share of the ceiling: {share:.0%} ({ours['flops'] / 1e9:.0f} GFLOP a step)")


def main() -> None:
    request = read_arguments()
    print(f"{request.recipe.id}, {request.settings.steps} steps, seed {request.settings.seed}", flush=True)
    results = {}
    for arm in ("stock", "heldout"):
        results[arm] = run_arm(arm, request)
        show(arm, results[arm], request.settings.tasks)
    stock, ours = results["stock"], results["heldout"]
    show_ceiling(ours)
    print(f"memory: {ours['peak_bytes'] / stock['peak_bytes']:.0%} of stock's")
    print(f"speed-up: {stock['seconds'] / ours['seconds']:.1f}")


if __name__ == "__main__":
    main()
