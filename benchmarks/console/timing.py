import statistics
import time
from collections.abc import Callable


def median_seconds(*works: Callable[[], object], repeats: int = 30, warm_ups: int = 3) -> list[float]:
    """One median for each work. They take turns at going first, so that a machine whose speed drifts favours none."""
    seconds: list[list[float]] = [[] for _ in works]
    for turn in range(warm_ups + repeats):
        for place in range(len(works)):
            index = (turn + place) % len(works)
            began = time.perf_counter()
            works[index]()
            seconds[index].append(time.perf_counter() - began)
    return [statistics.median(each[warm_ups:]) for each in seconds]
