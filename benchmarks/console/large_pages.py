"""A run's pages at 1,000 attempts, and then at 1,000,000 among 10,000,000."""

import html
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.console.bench import Bench
from benchmarks.console.large_runs import LargeRun
from benchmarks.console.result import Result
from benchmarks.open_page import polls_in
from tests.support.waiting import wait_until

SMALL, LARGE, OTHER_RUNS = 1000, 1_000_000, 9
# So many are about the most that every view of a finished run still checks, which makes them its slowest case.
MOST_TASKS = 1000
WARM_UPS, REPEATS, COUNTINGS = 10, 40, 5
POLL = {"HX-Request": "true", "HX-Target": "live"}
_STATEMENT = re.compile(r"^[^\[\n]*\[(\d+)\] LOG: +(?:statement|execute [^:]*): (.*)", re.MULTILINE)


class Cost(NamedTuple):
    milliseconds: float
    queries: int


class View(NamedTuple):
    path: str
    # Words without which the answer would be another page than the one that is meant.
    shows: str
    # Gives the request's headers. What it does is not timed.
    prepare: Callable[[], dict[str, str]] = dict


def measure(bench: Bench) -> Iterator[Result]:
    attempts = bench.size(LARGE, least=SMALL)
    small, large = _costs(bench, SMALL, 0), _costs(bench, attempts, OTHER_RUNS)
    for name, before in small.items():
        work, against, after = f"{name}, {attempts:,} attempts", f"at {SMALL:,}", large[name]
        yield Result.at_most(2, work, "ms", after.milliseconds, against, before.milliseconds)
        yield Result.at_most(1, work, "queries", after.queries, against, before.queries)


def _costs(bench: Bench, attempts: int, others: int) -> dict[str, Cost]:
    began = time.monotonic()
    run = LargeRun(bench, attempts, min(attempts // 10, MOST_TASKS), copies=others)
    run.report_health()
    bench.settle()
    print(f"    seeded {attempts * (1 + others):,} attempts in {time.monotonic() - began:.0f} s", file=sys.stderr)
    began = time.monotonic()
    bench.pages.get(f"/runs/{run.id}/findings/").raise_for_status()
    print(f"    made its findings in {time.monotonic() - began:.1f} s", file=sys.stderr)
    costs = {name: _cost(bench, view) for name, view in _while_running(bench, run, attempts).items()}
    run.finish()
    return costs | {
        "Run page, finished": _cost(bench, View(f"/runs/{run.id}/", "Held-out comparison")),
        "Comparison tab": _cost(bench, View(f"/runs/{run.id}/comparison/", 'id="changes"')),
    }


def _while_running(bench: Bench, run: LargeRun, attempts: int) -> dict[str, View]:
    page, listing = f"/runs/{run.id}/", f"/runs/{run.id}/attempts/"
    (last,) = re.findall(r'href="([^"]*)">Last<', bench.pages.get(listing).text)
    progress = polls_in(bench.pages.get(page).text)["progress"].path

    def after_an_attempt() -> dict[str, str]:
        run.report_attempt()
        return POLL

    return {
        "Run page": View(page, "Mean reward by step"),
        "Attempts, first page": View(listing, 'id="attempt-1"'),
        "Attempts, last page": View(html.unescape(last), f'id="attempt-{attempts}"'),
        "Attempts that were errors": View(f"{listing}?outcome=error", 'id="attempts"'),
        "Attempts by reward": View(f"{listing}?ordering=-reward", 'id="attempts"'),
        "A group": View(f"{listing}{attempts // 2}/group/", "Advantage"),
        "A task across training": View(f"{page}task/?task_id=train/7", "Mean reward"),
        "Findings, once made": View(f"{page}findings/", "None found"),
        "Live update, whole": View(page, "Mean reward by step", after_an_attempt),
        "Live update, counters": View(progress, "Training", after_an_attempt),
    }


def _cost(bench: Bench, view: View) -> Cost:
    seconds = []
    for _ in range(WARM_UPS + REPEATS):
        headers, began = view.prepare(), time.perf_counter()
        answer = bench.pages.get(view.path, headers=headers)
        seconds.append(time.perf_counter() - began)
        assert view.shows in answer.text, f"{view.path} does not show {view.shows}"
    return Cost(1000 * statistics.median(seconds[WARM_UPS:]), _queries(bench, view))


def _queries(bench: Bench, view: View) -> int:
    """From Postgres's own log. The request's connection is the one that reads the session."""
    counts = []
    _log_statements(bench, "all")
    try:
        with (bench.stack.folder / "logs" / "postgres.log").open(errors="replace") as log:
            for _ in range(COUNTINGS):
                headers = view.prepare()
                log.seek(0, 2)
                bench.pages.get(view.path, headers=headers)
                statements = _STATEMENT.findall(log.read())
                (backend,) = {backend for backend, text in statements if "django_session" in text}
                counts.append(Counter(each for each, text in statements if text.strip())[backend])
    finally:
        _log_statements(bench, "none")
    return statistics.median_low(counts)


def _log_statements(bench: Bench, which: str) -> None:
    bench.db.execute(f"ALTER SYSTEM SET log_statement = '{which}'")
    bench.db.execute("SELECT pg_reload_conf()")
    wait_until(lambda: bench.db.execute("SHOW log_statement").fetchone() == (which,), what="Postgres to reload")
