"""What each part of a running console takes of the processor and of memory. None of it has a target."""

import time
from collections import defaultdict
from contextlib import suppress

import psutil

from benchmarks.console.result import Result
from tests.support.stack import Stack

_WATCHERS = "supervisor and keeper"
# By a word of the command.
_PARTS = {"runs.runtimes.keeper": _WATCHERS, "workers.supervisor": _WATCHERS, "workers": "worker", "gunicorn": "web"}


def processor_use(stack: Stack, state: str, runs: int, seconds: float) -> list[Result]:
    """Over the next `seconds`."""
    parts, postgres = _parts(stack), psutil.Process(stack.pid("postgres"))
    before, began = _seconds(parts, postgres), time.monotonic()
    busy = psutil.cpu_percent(seconds)
    after, seconds = _seconds(parts, postgres), time.monotonic() - began
    used = {part: 1000 * (total - before[part]) / seconds for part, total in sorted(after.items())}
    # A cluster's runs have theirs on its nodes.
    watchers = [used.pop(_WATCHERS) / runs] if _WATCHERS in used else []
    return [
        *(figure(f"{state}: each run's {_WATCHERS}", "ms/s", share) for share in watchers),
        *(figure(f"{state}: {part}", "ms/s", share) for part, share in used.items()),
        figure(f"{state}: the machine, with jobs and pollers", "% busy", busy),
    ]


def memory_use(stack: Stack, runs: int) -> Result:
    resident = sum(process.memory_info().rss for process, part in _parts(stack).items() if part == _WATCHERS)
    return figure(f"Resident memory of each run's {_WATCHERS}", "MiB", resident / runs / 2**20)


def figure(work: str, unit: str, ours: float) -> Result:
    return Result(work, unit, ours, against=None, baseline=None, ratio=None, target="none", met=None)


def _parts(stack: Stack) -> dict[psutil.Process, str]:
    parts: dict[psutil.Process, str] = {}
    for process in stack.processes():
        with suppress(psutil.NoSuchProcess):
            if words := _PARTS.keys() & process.cmdline():
                parts[process] = _PARTS[words.pop()]
    return parts


def _seconds(parts: dict[psutil.Process, str], postgres: psutil.Process) -> dict[str, float]:
    # Postgres's own figure includes the connections that have closed.
    seconds = defaultdict(float, Postgres=sum(postgres.cpu_times()[:4]))
    for process, part in (parts | dict.fromkeys(postgres.children(), "Postgres")).items():
        with suppress(psutil.NoSuchProcess):
            seconds[part] += sum(process.cpu_times()[:2])
    return seconds
