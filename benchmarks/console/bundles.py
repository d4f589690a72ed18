"""Exporting and verifying a bundle, at 30,000 attempts and at ten times as many."""

import json
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import requests

from benchmarks.console.bench import WEB_PROCESSES, Bench
from benchmarks.console.large_runs import LargeRun
from benchmarks.console.result import Result
from tests.support.commands import HELDOUT
from tests.support.waiting import wait_until

ATTEMPTS = 30_000
# The baseline and the evaluation each have this share of the attempts.
SCORED_SHARE = 0.2
REPEATS = 3


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure(bench: Bench) -> Iterator[Result]:
    fewer = bench.size(ATTEMPTS, least=100)
    runs = [LargeRun(bench, attempts, round(attempts * SCORED_SHARE)) for attempts in (fewer, 10 * fewer)]
    bench.settle()
    for run in runs:
        run.report_health()
        run.finish()
    works: dict[str, Callable[[Bench, LargeRun], Cost]] = {"Bundle export": _export, "heldout verify": _verify}
    for name, work in works.items():
        turns = [[work(bench, run) for run in runs] for _ in range(REPEATS if bench.scale >= 1 else 1)]
        small, large = (Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*turns, strict=True))
        named, against = f"{name}, {10 * fewer:,} attempts", f"at {fewer:,}"
        yield Result.at_most(12, named, "s", large.seconds, against, small.seconds)
        yield Result.at_most(2, named, "MB", large.megabytes, against, small.megabytes)


def _export(bench: Bench, run: LargeRun) -> Cost:
    """By a new web server, so that its peak is this export's and nothing that came before."""
    bench.stack.kill("web")
    wait_until(lambda: _is_serving(bench, run), what="the web server to start again")
    began = time.perf_counter()
    with bench.api.get(f"runs/{run.id}/evidence/", stream=True) as answer, _bundle(bench, run).open("wb") as file:
        answer.raise_for_status()
        file.writelines(answer.iter_content(2**20))
    seconds = time.perf_counter() - began
    return Cost(seconds, max(_peak_megabytes(each.pid) for each in _web_processes(bench)))


def _verify(bench: Bench, run: LargeRun) -> Cost:
    """The peak is read while it runs. The figure that `wait4` gives would include this process's own."""
    command, findings = [HELDOUT, "verify", str(_bundle(bench, run)), "--json"], bench.folder / "findings.json"
    began, peak = time.perf_counter(), 0.0
    with findings.open("wb") as output, subprocess.Popen(command, stdout=output) as verifier:
        while verifier.poll() is None:
            peak = _peak_megabytes(verifier.pid) or peak
            time.sleep(0.01)
    seconds = time.perf_counter() - began
    found, claimed = json.loads(findings.read_text()), bench.api.read(f"runs/{run.id}/comparison/")
    assert found["sound"] and found["comparison"]["pairs"] == claimed["pairs"], found
    return Cost(seconds, peak)


def _bundle(bench: Bench, run: LargeRun) -> Path:
    return bench.folder / f"{run.id}.zip"


def _web_processes(bench: Bench) -> list[psutil.Process]:
    return psutil.Process(bench.stack.pid("web")).children()


def _is_serving(bench: Bench, run: LargeRun) -> bool:
    with suppress(requests.ConnectionError):
        return bench.api.get(f"runs/{run.id}/").ok and len(_web_processes(bench)) == WEB_PROCESSES
    return False


def _peak_megabytes(pid: int) -> float:
    """The kernel's high-water mark of resident memory. It is 0 for a process that has ended."""
    mark = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(mark[1]) * 1024 / 1e6 if mark else 0
