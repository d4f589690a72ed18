"""What a case is given: a running console, its Postgres, and MLflow or a worker when it asks."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.console.client import Client
from benchmarks.console.mlflow_server import MlflowServer
from console.services.folder import DataFolder, embedded_database_url
from console.services.servers import MOST_PROCESSES
from tests.support.commands import Foreground
from tests.support.live_api import LiveApi
from tests.support.stack import Stack, sign_in
from tests.support.waiting import wait_until

# The console's default. MLflow is given as many.
WEB_PROCESSES = min(MOST_PROCESSES, os.cpu_count() or 1)
# With these, the servers would use somebody's real database, broker or bucket, or other settings than their defaults.
_NOT_INHERITED = ("HELDOUT_", "MLFLOW_", "DATABASE_URL", "REDIS_URL", "PG")
_NOT_THINNED = """
    SELECT 1 FROM runs_metricseries AS series LEFT JOIN runs_metricoutline AS outline ON series_id = series.id
    WHERE series.count > coalesce(outline.count, 0) + 1000
"""
_NOT_INDEXED = """
    SELECT 1 FROM runs_run AS run
    WHERE last_seq / 2048 > (SELECT count(*) FROM runs_searchblock WHERE run_id = run.id AND size > 0)
"""


class Bench:
    """Every client keeps its connection open. A thread should have clients of its own."""

    def __init__(self, stack: Stack, scale: float) -> None:
        self.stack = stack
        self.scale = scale
        # For a case's files. It is removed at the end.
        self.folder: Path = stack.folder.parent
        self.api = self.new_api()
        self.pages = Client(stack.url)
        sign_in(self.pages, stack.sign_in_link)
        self.db = self.connect()
        self._workers: list[Foreground] = []

    def size(self, full: int, least: int = 1) -> int:
        return max(round(full * self.scale), least)

    def new_api(self) -> LiveApi:
        api = LiveApi(self.stack.url, self.stack.token)
        del api.headers["Connection"]
        return api

    def new_pages(self) -> Client:
        """Another tab of the signed-in browser."""
        pages = Client(self.stack.url)
        pages.cookies.update(self.pages.cookies)
        return pages

    def connect(self) -> psycopg.Connection[Any]:
        """To the console's database. Each statement commits by itself."""
        return psycopg.connect(embedded_database_url(DataFolder(self.stack.folder)), autocommit=True)

    @cached_property
    def mlflow(self) -> MlflowServer:
        return MlflowServer(self.stack, self.db, WEB_PROCESSES)

    def start_worker(self, *args: str) -> None:
        """With the options of `heldout worker`. It ends with the case, and its jobs with it."""
        self._workers.append(self.stack.start_worker(*args))

    def settle(self) -> None:
        """After seeding: what the reconciler, autovacuum and the checkpointer would do while something is timed."""
        wait_until(lambda: not self.db.execute(_NOT_THINNED).fetchone(), what="the reconciler to thin the metrics")
        wait_until(lambda: not self.db.execute(_NOT_INDEXED).fetchone(), timeout=3600, what="the search index")
        for database in self._databases():
            database.execute("VACUUM (ANALYZE)")
        self.db.execute("CHECKPOINT")

    def reset(self) -> None:
        """Neither server has a run when a case begins, so no result depends on the cases before it."""
        while self._workers:
            worker = self._workers.pop()
            with contextlib.suppress(ProcessLookupError):
                worker.ctrl_c()
            worker.wait(180)
        wait_until(self._remove_runs, what="the runs to be removed")
        if self._has_mlflow():
            self.mlflow.db.execute("TRUNCATE runs, trace_info CASCADE")
        self.db.execute("CHECKPOINT")

    def _remove_runs(self) -> bool:
        try:
            self.db.execute("TRUNCATE runs_run, runs_attempt, runs_trace, runs_metricpoint CASCADE")
        except psycopg.errors.DeadlockDetected:  # With the reconciler, which takes the tables in another order.
            return False
        return True

    def _has_mlflow(self) -> bool:
        return "mlflow" in vars(self)

    def _databases(self) -> list[psycopg.Connection[Any]]:
        return [self.db, self.mlflow.db] if self._has_mlflow() else [self.db]


@contextlib.contextmanager
def running_bench(scale: float) -> Iterator[Bench]:
    for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="heldout-bench-") as folder:
        stack = Stack(Path(folder) / "data", ["--no-worker"], {"HELDOUT_WEB_PROCESSES": str(WEB_PROCESSES)})
        try:
            yield Bench(stack.start(), scale)
        finally:
            # A second Ctrl-C must not leave the servers running.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            stack.destroy()
