"""The processor time and memory that watching one job takes. Run it as `python -m benchmarks.supervision`."""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.stack import Stack

SECONDS = 40
JOB = """
import itertools, json, sys, time
print("ready")
for task in itertools.count():
    time.sleep(1 / float(sys.argv[1]))
    event = {"kind": "task_completed", "phase": "training", "task_id": task, "outcome": "passed", "output": "x" * 1000}
    print(f"step {task}\\nheldout.event {json.dumps(event)}")
"""
PARTS = {"worker": "workers", "supervisor": "workers.supervisor", "keeper": "runs.runtimes.keeper"}


def measure(stack: Stack, events_per_second: float) -> None:
    run = stack.api.launch(command=[sys.executable, "-c", JOB, str(events_per_second)], outputs=["checkpoints/**"])
    stack.api.wait_for_log(run, "ready")
    parts = {name: next(each for each in stack.processes() if word in each.cmdline()) for name, word in PARTS.items()}
    before = {name: _seconds(process) for name, process in parts.items()}
    time.sleep(SECONDS)
    print(f"{events_per_second:g} events and log lines a second")
    for name, process in parts.items():
        share, memory = (_seconds(process) - before[name]) / SECONDS, process.memory_info().rss / 2**20
        print(f"  {name}: {share:.1%} of a core, {memory:.0f} MiB")
    stack.api.stop(run)
    stack.api.wait(run)


def _seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        console = Stack(Path(root) / "data")
        try:
            console.start()
            for rate in (0.001, 10):
                measure(console, rate)
        finally:
            console.destroy()
