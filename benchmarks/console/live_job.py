"""The job of the `live` case: `live_job.py RECORD print|file`. SIGUSR1 starts its events, and another ends them.

It notes in RECORD when it is ready, when it reports each attempt, and when SIGTERM comes. It works on through its grace
period, so that every run is still live when the last is stopped.
"""

import itertools
import json
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

import heldout

ATTEMPTS_IN_A_STEP = 10


def note(what: str, value: float) -> None:
    with Path(sys.argv[1]).open("a") as record:
        record.write(f"{what} {value}\n")


def report(event: dict[str, Any]) -> None:
    if sys.argv[2] == "file":
        heldout.emit(event)
    else:
        print("heldout.event", json.dumps(event), flush=True)


def attempt(number: int) -> None:
    step, passed = number // ATTEMPTS_IN_A_STEP, random.random() < 0.5
    result = {"outcome": "passed" if passed else "failed", "reward": int(passed), "output": "x" * 1000}
    note("attempt", time.monotonic())
    report({"kind": "task_completed", "phase": "training", "task_id": number, "step": step, **result})
    if (number + 1) % ATTEMPTS_IN_A_STEP == 0:
        report({"kind": "metric", "step": step, "values": {"loss": random.random(), "entropy": random.random()}})
        print(f"step {step}", flush=True)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: note("sigterm", time.monotonic()))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    note("ready", time.monotonic())
    signal.sigwait([signal.SIGUSR1])
    for number in itertools.count():
        # Uneven, so that no job stays in step with its supervisor or its page.
        time.sleep(random.uniform(0.5, 1.5))
        if signal.SIGUSR1 in signal.sigpending():
            break
        attempt(number)
    note("done", time.monotonic())
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
