"""Counts an environment's distinct tasks, as far as time allows."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from environments.check.findings import Finding, finding
from environments.episodes import Task

MOST_DRAWS = 2000
# A slow generator is given time for this many.
FEWEST_DRAWS = 20
# A quarter of these are held out, and fewer than 50 tasks can show only a very large effect.
ENOUGH_TASKS = 200


@dataclass
class Census:
    tasks: dict[str, Task] = field(default_factory=dict)
    draws: int = 0
    # Whether the stream ended.
    whole: bool = False


def take_census(stream: Iterable[Task], seconds: float) -> Census:
    census, began = Census(), None
    for task in stream:
        # The first task also waits for the environment to open.
        began = began or time.monotonic()
        census.draws += 1
        census.tasks.setdefault(task.id, task)
        if census.draws == MOST_DRAWS or (census.draws >= FEWEST_DRAWS and time.monotonic() > began + seconds):
            return census
    census.whole = True
    return census


def distinct_tasks(census: Census) -> Finding:
    count = len(census.tasks)
    detail = (
        f"It has {count:,} distinct tasks."
        if census.whole
        else f"{census.draws:,} draws gave {count:,} distinct tasks."
    )
    if count < 2:
        return finding("distinct", "failed", f"{detail} That leaves none to hold out.")
    if count < ENOUGH_TASKS and (census.whole or count < census.draws / 2):
        return finding("distinct", "warning", f"{detail} A comparison on so few can show only a very large effect.")
    return finding("distinct", "passed", detail)
