"""Tasks from an environment that has only a seed to choose them by."""

from collections.abc import Callable, Iterator
from itertools import count
from random import Random

from environments.episodes import Task

# Drawing a task here can mean a page load or a request, so a source is given up on sooner than a generator is.
# Of equally likely tasks, the last is then missed about once in 20,000 times.
LEAST_PATIENCE = 50
PATIENCE_PER_TASK = 10


def seeded_tasks(task_at: Callable[[int], Task], seed: int) -> Iterator[Task]:
    """Ends when seeds have long brought nothing new. They are scattered, since neighbours often share tasks."""
    seeds, seen, last_new = Random(seed), set[str](), 0
    for draw in count():
        task = task_at(seeds.getrandbits(31))
        if task.id not in seen:
            seen.add(task.id)
            last_new = draw
        elif draw - last_new > LEAST_PATIENCE + PATIENCE_PER_TASK * len(seen):
            return
        yield task
