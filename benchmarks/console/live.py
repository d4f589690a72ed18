"""From an event being printed to its run's page showing it, and from Stop to SIGTERM, with many runs and pages."""

import re
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import psutil

from benchmarks.console.bench import Bench
from benchmarks.console.processor_use import memory_use, processor_use
from benchmarks.console.result import Result
from benchmarks.open_page import updates
from tests.support.waiting import wait_until

RUNS = 50
TARGET_SECONDS = 2
SILENT_SECONDS = 10
STEADY_SECONDS = 60
BETWEEN_STOPS_SECONDS = 0.6
# A supervisor takes a second or two to load, and a run whose start is too slow is given up.
STARTED_AT_ONCE = 4
_COUNT = re.compile(r'\?phase=training">([\d,]+) attempt')


class LiveRun:
    """A real job and its open page. All times are from the monotonic clock, which a host's processes share."""

    def __init__(self, bench: Bench, number: int) -> None:
        self._record = bench.folder / f"live-{number}"
        self._record.write_text("")
        self._browser = bench.new_pages()
        script = Path(__file__).with_name("live_job.py")
        command = ["python", "-P", str(script), str(self._record), "file" if number % 2 else "print"]
        self.id = bench.api.launch(command=command, outputs=["checkpoints/**"], grace_seconds=300)["id"]
        # When the page first counted each attempt.
        self.shown_at: list[float] = []
        self.stopped_at = 0.0
        self.opened = threading.Event()

    @cached_property
    def job(self) -> psutil.Process:
        """Found by its record's path, since its own process id is that of a namespace. Its wrappers have children."""
        wait_until(lambda: self.noted("ready"), what=f"run {self.id} to start")
        named = (each for each in psutil.process_iter(["cmdline"]) if str(self._record) in (each.info["cmdline"] or []))
        (job,) = (each for each in named if not each.children())
        return job

    def noted(self, what: str) -> list[float]:
        return [float(value) for value in re.findall(rf"{what} (\S+)\n", self._record.read_text())]

    def watch(self, until: threading.Event) -> None:
        for answer in updates(self._browser, f"/runs/{self.id}/"):
            self.opened.set()
            if count := _COUNT.search(answer):
                self.shown_at += [time.monotonic()] * (int(count[1].replace(",", "")) - len(self.shown_at))
            if until.is_set():
                return

    def press_stop(self) -> None:
        self.stopped_at = time.monotonic()
        self._browser.post(f"/runs/{self.id}/stop/", headers={"X-CSRFToken": str(self._browser.cookies["csrftoken"])})

    def has_shown_all(self) -> bool:
        return bool(self.noted("done")) and len(self.shown_at) >= len(self.noted("attempt"))

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.job.kill()


def measure(bench: Bench) -> Iterator[Result]:
    count = bench.size(RUNS, least=2)
    bench.start_worker("--slots", str(count))
    with ExitStack() as jobs:
        runs = _start(bench, count, jobs)
        use = processor_use(bench.stack, f"Processor, {count} silent runs", count, SILENT_SECONDS)
        use += [*_watch_and_stop(bench, runs), memory_use(bench.stack, count)]
        stored = dict(bench.db.execute("SELECT id::text, last_seq FROM runs_run WHERE status = 'stopping'").fetchall())
        assert stored == {run.id: len(run.noted("attempt")) for run in runs}, "a run ended, or lacks attempts"
    visible = [seen - sent for run in runs for seen, sent in zip(run.shown_at, run.noted("attempt"), strict=True)]
    load = f"{count} runs and pages"
    yield from _spread(f"Event printed to visible, {load}", visible)
    yield from _spread(f"Stop to SIGTERM, {load}", [run.noted("sigterm")[0] - run.stopped_at for run in runs])
    yield from use


def _start(bench: Bench, count: int, jobs: ExitStack) -> list[LiveRun]:
    runs: list[LiveRun] = []
    for number in range(count):
        runs.append(LiveRun(bench, number))
        jobs.callback(runs[-1].kill)
        if len(runs) >= STARTED_AT_ONCE:
            _wait_for_supervisor(bench, runs[-STARTED_AT_ONCE])
    for run in runs[-STARTED_AT_ONCE:]:
        _wait_for_supervisor(bench, run)
    return runs


def _wait_for_supervisor(bench: Bench, run: LiveRun) -> None:
    """A job can start before its supervisor has loaded, whose first delivery is the provenance."""
    assert run.job.is_running()
    delivered = "SELECT 1 FROM runs_run WHERE id = %s AND provenance <> '{}'"
    wait_until(lambda: bench.db.execute(delivered, [run.id]).fetchone(), what=f"the supervisor of run {run.id}")


def _watch_and_stop(bench: Bench, runs: list[LiveRun]) -> list[Result]:
    """Returns what the processor did before the first Stop."""
    closing = threading.Event()
    with ThreadPoolExecutor(len(runs)) as tabs, ExitStack() as at_the_end:
        at_the_end.callback(closing.set)
        pages = []
        for run in runs:
            pages.append(tabs.submit(run.watch, closing))
            assert run.opened.wait(120), f"the page of run {run.id} did not open"
        for run in runs:
            run.job.send_signal(signal.SIGUSR1)
            time.sleep(0.2)
        state, seconds = f"Processor, {len(runs)} runs and pages", bench.size(STEADY_SECONDS, least=15)
        use = processor_use(bench.stack, state, len(runs), seconds)
        for run in runs:
            run.press_stop()
            time.sleep(BETWEEN_STOPS_SECONDS)
        wait_until(lambda: all(run.noted("sigterm") for run in runs), what="every SIGTERM")
        for run in runs:
            run.job.send_signal(signal.SIGUSR1)
        wait_until(lambda: any(page.done() for page in pages) or all(run.has_shown_all() for run in runs))
    for page in pages:
        page.result()
    return use


def _spread(work: str, seconds: list[float]) -> Iterator[Result]:
    figures = {
        "median": statistics.median(seconds),
        "95th percentile": statistics.quantiles(seconds, n=20, method="inclusive")[-1],
        f"worst of {len(seconds):,}": max(seconds),
    }
    for name, figure in figures.items():
        yield Result.under(TARGET_SECONDS, f"{work}: {name}", "s", figure)
