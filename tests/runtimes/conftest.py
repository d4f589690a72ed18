"""Real keepers with real jobs. The test stands where the supervisor would, so no database is needed."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid

import pytest

from heldout.protocol import SYSTEM_SOURCE
from runs.protocol.spec import RunSpec
from runs.runtimes import processes
from runs.runtimes.folder import Assignment, Orders, RunFolder
from tests.support.docker_engine import IMAGE
from tests.support.waiting import wait_until


class Kept:
    def __init__(self, folder, assignment, environment, under):
        self.folder, self.assignment = folder, assignment
        self.orders = Orders(deadline=assignment.deadline)
        command = [*under, sys.executable, "-m", "runs.runtimes.keeper", folder.root]
        self.keeper = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)

    def order(self, **changes):
        self.orders = self.orders.model_copy(update=changes)
        self.keeper.stdin.write(self.orders.model_dump_json().encode() + b"\n")
        self.keeper.stdin.flush()
        return self

    def wait(self):
        assert self.keeper.wait(180) == 0
        assert self.processes() == []
        return self.folder.ending()

    def wait_for(self, text):
        wait_until(lambda: text in self.log or self.folder.ending(), what=lambda: f"{text!r} in {self.log!r}")
        assert text in self.log
        return self

    def processes(self):
        return processes.marked(self.assignment.run_id)

    @property
    def log(self):
        return _whole(self.folder.log).decode(errors="replace")

    @property
    def events(self):
        return self._events(system=False)

    @property
    def system_events(self):
        return self._events(system=True)

    def _events(self, system):
        events = map(json.loads, _whole(self.folder.events).splitlines())
        return [event for event in events if (event.get("source") == SYSTEM_SOURCE) == system]

    @property
    def provenance(self):
        return json.loads(self.folder.provenance.read_text())


def _whole(spool):
    data = b""
    while more := spool.read(len(data), 2**24):
        data += more
    return data


@pytest.fixture(params=["process", "bubblewrap", "docker"])
def runtime(request):
    return request.param


@pytest.fixture(params=["bubblewrap", "docker"])
def sandbox(request):
    return request.param


@pytest.fixture
def keep(request, tmp_path):
    """`keep(shell script or command, **fields of the specification or of the assignment)` starts a job."""
    started = []

    def start(command, *, runtime="process", secrets=None, archive=None, worker_env=None, under=(), **fields):
        environment = os.environ | (worker_env or {})
        if runtime == "docker":
            environment["DOCKER_HOST"] = request.getfixturevalue("engine").host
            fields.setdefault("image", IMAGE)
        assignment = _assignment(tmp_path, command, runtime, fields)
        folder = RunFolder(tmp_path / "jobs" / "bench" / str(assignment.run_id))
        os.close(folder.create(assignment))
        if archive:
            shutil.copy(archive, folder.archive)
        started.append(Kept(folder, assignment, environment, under))
        return started[-1].order(secrets=secrets or {})

    yield start
    for kept in started:
        kept.keeper.kill()
        kept.keeper.wait()
        kept.keeper.stdin.close()
        processes.kill_all(kept.assignment.run_id, own=False)
        kept.folder.remove()


@pytest.fixture
def claimed(tmp_path):
    """`claimed(command)` is a run's folder as the worker hands it to a supervisor."""

    def create(command):
        folder = RunFolder(tmp_path / "run")
        os.close(folder.create(_assignment(tmp_path, command, "process", {})))
        return folder

    return create


def _assignment(root, command, runtime, fields):
    own = {name: fields.pop(name) for name in list(fields) if name in Assignment.model_fields}
    (root / "cache").mkdir(exist_ok=True)
    usual = {
        "run_id": uuid.uuid4(),
        "spec": RunSpec(
            command=["sh", "-c", command] if isinstance(command, str) else command, runtime=runtime, **fields
        ),
        "claimed_at": time.monotonic(),
        "worker": "bench",
        "deadline": None,
        "gpu_ids": [],
        "threads": 1,
        "folders": {},
        "cache": root / "cache",
        "private": root,
        "shares_models": False,
        "log_limit_mb": 8,
        "disk_mb": 64,
        "docker_network": "none",
        "open_hosts": [],
        "closed_hosts": [],
    }
    return Assignment(**usual | own)
