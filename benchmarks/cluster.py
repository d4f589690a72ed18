"""200 live cluster runs on one console. docs/reference/scale.md has the method.

The console, its worker and Kubernetes' control plane are real. Each pod is a thread here, which runs Heldout's own
reporting code, since 200 pods' processes would need more memory than the console that is being measured.
"""

import argparse
import json
import random
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import tomlkit

from benchmarks.console.bench import Bench, running_bench
from benchmarks.console.processor_use import figure, processor_use
from benchmarks.console.report import Report, describe
from benchmarks.console.result import Result
from benchmarks.console.timing import median_seconds
from runs.runtimes.clusters.exchange import TICKET_VARIABLE, JobFolder, Ticket
from runs.runtimes.clusters.scheduler import JOB_ID_VARIABLE, TOKEN_VARIABLE
from runs.runtimes.folder import Ending, RunFolder
from tests.acceptance.clusters.kubernetes_cluster import KubernetesCluster
from tests.acceptance.clusters.stand_in_node import RunningPod, now
from tests.support.waiting import wait_until
from workers.node.__main__ import DELIVERY_SECONDS, Reporter
from workers.node.console import HttpConsole
from workers.node.courier import Courier

RUNS = 200
STEP_SECONDS = 10
ATTEMPTS_IN_A_STEP = 10
STEADY_SECONDS = 30
PATIENCE_SECONDS = 900


class Job(threading.Thread):
    """In place of a pod's process, its keeper and its command."""

    reporting = threading.Event()
    started: dict[str, "Job"] = {}

    def __init__(self, env: dict[str, str]) -> None:
        super().__init__(daemon=True)
        ticket, token = Ticket.model_validate_json(env[TICKET_VARIABLE]), env[TOKEN_VARIABLE]
        self.folder = JobFolder(ticket, token)
        self.folder.claim(env[JOB_ID_VARIABLE], 0)
        console = HttpConsole(str(ticket.console_url), ticket.run_id, token)
        self.reporter = Reporter(Courier(ticket, token, env[JOB_ID_VARIABLE], console))
        # When each step's last attempt was written, and when it was first seen in the database.
        self.written: list[float] = []
        self.stored: list[float] = []
        self.stopped_at: float | None = None
        self.started[str(ticket.run_id)] = self

    def poll(self) -> int | None:
        return None if self.is_alive() else 0

    def run(self) -> None:
        self.reporter.start()
        began, due = time.monotonic(), None
        while not (orders := self.folder.orders()) or not orders.stop:
            time.sleep(1)
            if orders and self.reporting.is_set():
                self.folder.lead.reserve.unlink(missing_ok=True)
                due = due or time.monotonic() + random.uniform(0, STEP_SECONDS)
                if time.monotonic() >= due:
                    due += STEP_SECONDS
                    self._step(self.folder.lead)
        self.stopped_at = time.monotonic()
        self.folder.lead.end(Ending(stopped=orders.stop, seconds=self.stopped_at - began))
        self.folder.mark_exited(0)
        self.reporter.finish(DELIVERY_SECONDS)

    def _step(self, node: RunFolder) -> None:
        step = len(self.written)
        attempt = {
            "kind": "task_completed",
            "phase": "training",
            "step": step,
            "outcome": "passed",
            "output": "x" * 1000,
        }
        events = [attempt | {"task_id": f"{step}-{number}"} for number in range(ATTEMPTS_IN_A_STEP)]
        events.append({"kind": "metric", "step": step, "values": {"loss": random.random(), "entropy": random.random()}})
        self.written.append(time.monotonic())
        node.events.append_lines([json.dumps(event).encode() for event in events])
        node.log.append_lines([f"step {step}".encode()])


class ThreadPod(RunningPod):
    needs_root = False
    sync_seconds = 3

    def _start(self, container: dict[str, Any]) -> None:
        self.process = Job(self._variables(container))
        self.process.start()
        self.states[self.turn] = {"running": {"startedAt": now()}}

    def _signal(self, number: int, depth: int) -> None:
        """A run whose job is cancelled before it is stopped fails the benchmark by its status."""

    def kill(self) -> None:
        """A thread ends with the benchmark."""


def measure(bench: Bench, cluster: KubernetesCluster) -> Iterator[Result]:
    count, file = bench.size(RUNS, least=2), bench.folder / "clusters.toml"
    file.write_text(tomlkit.dumps({"lab": cluster.definition | {"console_url": bench.stack.url, "max_jobs": count}}))
    bench.stack.start_worker(env={"HELDOUT_CLUSTERS": str(file)})
    wait_until(lambda: bench.api.rows("clusters/"), what="the cluster")
    began = time.monotonic()
    runs = [bench.api.launch(command="true", cluster="lab", spending_limit="10")["id"] for _ in range(count)]
    _wait_for(bench, count, "status = 'running'")
    wait_until(lambda: all(job.folder.orders() for job in Job.started.values()), PATIENCE_SECONDS, "the briefings")
    yield figure(f"First launch to {count} runs live", "s", time.monotonic() - began)

    done = threading.Event()
    watching = threading.Thread(target=_watch, args=[bench, done], daemon=True)
    watching.start()
    Job.reporting.set()
    time.sleep(STEP_SECONDS)
    yield from processor_use(bench.stack, f"Processor, {count} runs", count, bench.size(STEADY_SECONDS, least=15))
    pages = {"Home": "/", "Runs": "/runs/", "Workers": "/workers/", "A run": f"/runs/{runs[0]}/"}
    times = median_seconds(*(lambda path=path: bench.pages.get(path) for path in pages.values()), repeats=3, warm_ups=1)
    yield from (figure(f"Page: {name}", "ms", 1000 * seconds) for name, seconds in zip(pages, times, strict=True))
    yield figure("Memory of the console, its worker and Postgres", "MiB", _memory(bench) / 2**20)
    [(connections,)] = bench.db.execute("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'")
    yield figure("Database connections", "", connections)
    _wait_for(bench, count, "status = 'running'", timeout=0)
    steps = [(job, step) for job in Job.started.values() for step in range(len(job.written))]
    Job.reporting.clear()
    wait_until(lambda: all(step < len(job.stored) for job, step in steps), PATIENCE_SECONDS, "the last steps")
    delays = [job.stored[step] - job.written[step] for job, step in steps]
    yield from _spread("Step written to stored", delays)

    done.set()
    asked = {}

    def stop(run: str) -> None:
        asked[run] = time.monotonic()
        bench.new_api().stop(run)

    with ThreadPoolExecutor(8) as people:
        list(people.map(stop, runs))
    _wait_for(bench, count, "status = 'stopped' AND reason = 'user' AND concluded_at IS NOT NULL")
    yield figure(f"First Stop to {count} runs sealed", "s", time.monotonic() - asked[runs[0]])
    yield from _spread("Stop to the job's node", [(Job.started[run].stopped_at or 0) - asked[run] for run in runs])
    sent = {run: len(job.written) * ATTEMPTS_IN_A_STEP for run, job in Job.started.items()}
    assert dict(bench.db.execute("SELECT id::text, last_seq FROM runs_run").fetchall()) == sent, "attempts are missing"
    wait_until(lambda: not cluster.leftovers(), PATIENCE_SECONDS, cluster.leftovers)
    yield figure("Attempts, each stored once", "", sum(sent.values()))


def _wait_for(bench: Bench, count: int, condition: str, timeout: float = PATIENCE_SECONDS) -> None:
    def statuses() -> str:
        return str(bench.db.execute("SELECT status, reason, count(*) FROM runs_run GROUP BY 1, 2").fetchall())

    query = f"SELECT 1 FROM runs_run WHERE {condition} HAVING count(*) = {count}"
    wait_until(lambda: bench.db.execute(query).fetchone(), timeout, statuses)


def _watch(bench: Bench, until: threading.Event) -> None:
    with bench.connect() as database:
        while not until.wait(0.2):
            for run, attempts in database.execute("SELECT id::text, last_seq FROM runs_run").fetchall():
                stored = Job.started[run].stored
                stored += [time.monotonic()] * (attempts // ATTEMPTS_IN_A_STEP - len(stored))


def _memory(bench: Bench) -> int:
    """Proportional, since forked processes share most of their pages."""
    postgres, total = psutil.Process(bench.stack.pid("postgres")), 0
    for process in {*bench.stack.processes(), postgres, *postgres.children()}:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def _spread(work: str, seconds: list[float]) -> Iterator[Result]:
    yield figure(f"{work}: median", "s", statistics.median(seconds))
    yield figure(f"{work}: 95th percentile", "s", statistics.quantiles(seconds, n=20, method="inclusive")[-1])
    yield figure(f"{work}: worst of {len(seconds):,}", "s", max(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, metavar="F", help="a share of the full size, to rehearse")
    with running_bench(parser.parse_args().scale) as bench:
        (folder := Path(bench.folder, "kubernetes")).mkdir()
        report = Report(describe(bench))
        with KubernetesCluster(folder, ThreadPod) as cluster:
            try:
                for result in measure(bench, cluster):
                    report.results.append(result)
            except Exception:
                print(bench.stack.logs())
                raise
            finally:
                print(report.text())


if __name__ == "__main__":
    main()
