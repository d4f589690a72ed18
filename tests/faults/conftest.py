from contextlib import suppress
from decimal import Decimal

import psutil
import pytest

from runs.protocol.spec import KILL_MARGIN_SECONDS
from tests.support.jobs import event_line, processes_of
from tests.support.waiting import wait_until

LEASE_SECONDS = 5
DOLLARS_PER_SECOND = Decimal("0.001")


@pytest.fixture(scope="package")
def fragile(consoles):
    """One console for all the faults. Each test leaves it whole."""
    env = {"HELDOUT_LEASE_SECONDS": str(LEASE_SECONDS), "HELDOUT_LOG_LIMIT_MB": "64"}
    stack = consoles.make("--slots", "3", "--price-per-hour", DOLLARS_PER_SECOND * 3600, env=env).start()
    yield stack
    consoles.destroy(stack)


class Counter:
    """A job that reports numbered attempts until told to finish, and keeps its own record outside the console."""

    def __init__(self, stack, folder, before="", **body):
        self.stack, self.api, self.folder = stack, stack.api, folder
        folder.mkdir()
        script = f"""
            echo started >>{folder}/starts
            {before}
            n=0
            until [ -e {folder}/finish ]; do
                n=$((n + 1)); printf 'line %s\\n{event_line("%s")}\\n' $n $n; echo $n >>{folder}/reported; sleep 0.2
            done
            echo $n >total
        """
        self.run = self.api.launch(command=script, outputs=["total", "checkpoint"], **body)

    def under_way(self):
        self.run = self.api.wait(self.run, lambda now: now["phases"]["baseline"]["attempts"])
        return self

    def reported(self):
        return len((self.folder / "reported").read_text().split())

    def outlive(self, seconds):
        """Wait, by the job's own count, until it has gone on for at least that long."""
        enough = self.reported() + seconds * 5
        wait_until(lambda: self.reported() > enough, what="the job to go on")

    def finish(self):
        (self.folder / "finish").touch()

    def supervisor(self):
        return watcher(self.stack, self.run, "workers.supervisor")

    def keeper(self):
        return watcher(self.stack, self.run, "runs.runtimes.keeper")

    def freeze_supervisor(self):
        (supervisor := self.supervisor()).suspend()
        return supervisor

    def leave(self, seconds):
        """Cut the spending limit so that SIGKILL is due that soon, however long this machine took to start the job."""
        self.stack.sql(
            "UPDATE runs_run SET spending_limit = (extract(epoch FROM now() - started_at) + %s) * %s WHERE id = %s",
            *(seconds + KILL_MARGIN_SECONDS, DOLLARS_PER_SECOND, self.run["id"]),
        )
        self.wait_for_renewals()

    def wait_for_renewals(self):
        """After two, the keeper has been told of whatever changed before the first."""
        seen, lease = set(), "SELECT lease_expires_at FROM runs_run WHERE id = %s"
        wait_until(lambda: seen.update(self.stack.sql(lease, self.run["id"])) or len(seen) > 2)

    def wait_until_gone(self):
        wait_until(lambda: not processes_of(self.run), what="the job's processes to end")

    def ended(self):
        """The run, once it is checked that it ran once, left no process, kept its limit and lost nothing."""
        run = self.api.wait(self.run, lambda now: now["concluded_at"])
        assert (self.folder / "starts").read_text() == "started\n"
        assert processes_of(run) == []
        assert 0 < Decimal(run["cost"]) <= Decimal(run["spending_limit"])
        assert run["events"]["duplicates"] == run["events"]["rejected"] == 0
        # The job may have been killed between reporting an attempt and noting that it had.
        attempts = run["phases"]["baseline"]["attempts"]
        assert attempts - self.reported() in (0, 1)
        lines = [line for line in self.api.log(run).splitlines() if line.startswith("line")]
        assert lines == [f"line {number}" for number in range(1, attempts + 1)]
        return run


def watcher(stack, run, module):
    for process in stack.processes():
        with suppress(psutil.Error):
            if module in process.cmdline() and any(word.endswith(run["id"]) for word in process.cmdline()):
                return process
    raise AssertionError(f"Run {run['id']} has no {module}.")


@pytest.fixture
def count(fragile, tmp_path):
    """`count(shell lines to run first, **launch body)` launches a `Counter`."""
    made = []

    def launch(before="", **body):
        made.append(Counter(fragile, tmp_path / str(len(made)), before, **body))
        return made[-1]

    wait_until(lambda: _is_whole(fragile), what="the console to recover from the last fault")
    yield launch
    for counter in made:
        counter.finish()


def _is_whole(stack):
    try:
        return any(worker["online"] for worker in stack.api.get("workers/").json().get("results", []))
    except OSError:
        return False
