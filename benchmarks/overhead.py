"""What the console adds to the quickstart recipe while its run page is polled. docs/performance.md has the method."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import datetime
from pathlib import Path

import requests

if not __package__:
    # As a script it has its own folder first, where benchmarks/console hides the package `console`.
    sys.path[0] = str(Path(__file__).parent.parent)

from benchmarks.open_page import updates
from recipes.compile import JobRequest, Settings, compile_job
from recipes.definition import find_recipe
from runs.protocol.spec import WORKER_PYTHON
from tests.support.stack import Stack, sign_in

RECIPE = "arithmetic-135m"
HOUR = 3600


def bare_seconds(settings: Settings, folder: Path) -> float:
    """The job's own process, with no console running and its events going to a file."""
    recipe = find_recipe(RECIPE)
    assert recipe
    spec = compile_job(request := JobRequest(recipe=recipe, mode="train_and_compare", settings=settings))
    folder.mkdir()
    (folder / "spec.json").write_text(request.model_dump_json())
    variables = {"HELDOUT_SPEC": str(folder / "spec.json"), "HELDOUT_RUN_ID": str(uuid.uuid4())}
    command = [sys.executable if word == WORKER_PYTHON else word for word in spec.command]
    with (folder / "log").open("wb") as log:
        began = time.monotonic()
        subprocess.run(command, cwd=folder, env=os.environ | spec.env | variables, stdout=log, stderr=log, check=True)
        return time.monotonic() - began


def console_seconds(settings: Settings, stack: Stack) -> float:
    """From the launch to the sealed comparison."""
    stack.start()
    browser = requests.Session()
    sign_in(browser, stack.sign_in_link)
    run = stack.api.launch(recipe=RECIPE, settings=settings.model_dump(include={"tasks", "steps", "seed"}))
    for _ in updates(browser, f"{stack.url}/runs/{run['id']}/"):
        pass
    comparison, run = stack.api.comparison(run, HOUR), stack.api.run(run)
    passes = " -> ".join(str(run["phases"][phase]["passed"]) for phase in ("baseline", "evaluation"))
    print(f"  seed {settings.seed}: {passes} of {settings.tasks}, {comparison['verdict']} ({comparison['trust']})")
    stack.stop()
    return (datetime.fromisoformat(run["concluded_at"]) - datetime.fromisoformat(run["created_at"])).total_seconds()


def measure(sizes: list[Settings], stack: Stack, folder: Path) -> float:
    stack.start()
    stack.api.comparison(stack.api.post(f"recipes/{RECIPE}/qualify/").json(), HOUR)
    stack.stop()
    bare, managed = 0.0, 0.0
    for index, settings in enumerate(sizes):
        # Each goes first in turn, so that a machine whose speed drifts favours neither.
        if index % 2:
            with_console, without = console_seconds(settings, stack), bare_seconds(settings, folder / str(index))
        else:
            without, with_console = bare_seconds(settings, folder / str(index)), console_seconds(settings, stack)
        print(f"  seed {settings.seed}: bare {without:.1f} s, through the console {with_console:.1f} s", flush=True)
        bare, managed = bare + without, managed + with_console
    return managed / bare - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2], help="one pair of runs for each")
    args = parser.parse_args()
    sizes = [Settings(tasks=args.tasks, steps=args.steps, seed=seed) for seed in args.seeds]
    with tempfile.TemporaryDirectory(prefix="heldout-overhead-") as folder:
        stack = Stack(Path(folder) / "data")
        try:
            print(f"overhead: {measure(sizes, stack, Path(folder)):.1%}")
        finally:
            stack.destroy()


if __name__ == "__main__":
    main()
