import os
import pkgutil
import signal
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import runs
from runs.protocol.vocabulary import StopReason
from runs.runtimes.container import ENGINE_SECONDS, MAX_PROCESSES
from runs.runtimes.folder import Deadline
from runs.runtimes.registry import end_orphaned_job
from tests.support.docker_engine import IMAGE
from tests.support.jobs import STUBBORN
from tests.support.waiting import wait_until

FETCH = """
import sys, urllib.error, urllib.request
try:
    print(urllib.request.urlopen(sys.argv[1]).read().decode())
except urllib.error.HTTPError as error:
    print(error.code, error.reason)
"""


@pytest.fixture
def server():
    """Stands for a service on the worker's host, such as the database or a package mirror."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            self.send_response(404 if self.path.startswith("/v2") else 200)
            self.end_headers()
            self.wfile.write(b"served")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_sandbox_reaches_no_key_no_other_run_and_no_local_server(keep, sandbox, tmp_path, server):
    (tmp_path / "secret_key").write_text("the signing key")
    (tmp_path / "corpus").mkdir()
    other = keep("echo another run >weights; echo ready; sleep 600").wait_for("ready")
    script = f"""
        cat {tmp_path}/secret_key {other.folder.work}/weights ../assignment.json /proc/{other.keeper.pid}/environ
        touch $HELDOUT_INPUTS/data/new || echo inputs are read-only
        grep CapEff /proc/self/status
        ! command -v wget || http_proxy= wget -O - http://{server.host}/
        ! command -v bash || bash -c 'echo GET /direct >/dev/tcp/{server.host.replace(":", "/")}'
        echo done
    """
    job = keep(script, runtime=sandbox, folders={"data": tmp_path / "corpus"})
    assert job.wait().exit_code == 0
    assert job.log.count("No such file") == 4, job.log
    assert "inputs are read-only" in job.log
    assert "CapEff:\t0000000000000000" in job.log
    assert "refused" in job.log
    assert server.asked == []


@pytest.mark.parametrize(("opened", "closed", "answer"), [(0, 0, "403 A sandbox"), (1, 0, "served"), (1, 1, "403")])
def test_bubblewrap_reaches_a_private_host_only_if_it_is_opened_and_no_store(keep, server, opened, closed, answer):
    hosts = {"open_hosts": [server.host] * opened, "closed_hosts": [server.host] * closed}
    command = [sys.executable, "-c", FETCH, f"http://{server.host}/simple"]
    job = keep(command, runtime="bubblewrap", env={"no_proxy": "", "NO_PROXY": ""}, **hosts)
    job.wait()
    assert job.log.startswith(answer)
    assert server.asked == ["/simple"] * (answer == "served")


@pytest.mark.parametrize("runtime", ["process", "bubblewrap"])
def test_the_client_is_importable_without_being_installed(keep, runtime):
    job = keep(["{python}", "-S", "-c", "import heldout; print(heldout.__file__)"], runtime=runtime)
    assert job.wait().exit_code == 0
    assert job.log.endswith("/client/heldout/__init__.py\n")


@pytest.mark.parametrize("runtime", ["process", "bubblewrap"])
def test_python_has_the_workers_libraries_and_pip_installs_for_the_job_alone(keep, runtime, tmp_path):
    with zipfile.ZipFile(tmp_path / "wheel", "w") as wheel:
        wheel.writestr("jobs_own.py", "import psutil; print('both found')")
        wheel.writestr("jobs_own-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: jobs-own\nVersion: 1\n")
        wheel.writestr("jobs_own-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("jobs_own-1.dist-info/RECORD", "")
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as code:
        code.write(tmp_path / "wheel", name := "jobs_own-1-py3-none-any.whl")
    job = keep(
        ["python3", "-c", "import jobs_own; print(jobs_own.__file__)"],
        setup_command=["pip", "install", "--no-index", name],
        runtime=runtime,
        archive=tmp_path / "code.zip",
        code={"archive": {"path": "code.zip", "key": "", "sha256": "", "size": 0}},
        worker_env={"PATH": os.defpath},
    )
    assert job.wait().exit_code == 0, job.log
    assert "both found" in job.log
    assert list(job.folder.home.rglob("jobs_own.py"))


@pytest.mark.parametrize("runtime", ["process", "bubblewrap"])
def test_a_jobs_own_folders_win_over_heldouts_packages(keep, runtime, tmp_path):
    names = [each.name for each in pkgutil.iter_modules([Path(runs.__file__).parents[1]]) if each.ispkg]
    script = "".join(f"import {name}.sub.utils\n" for name in names)
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as code:
        for name in names:
            code.writestr(f"{name}/sub/utils.py", "print(__name__)")
        code.writestr("train.py", script)
        code.writestr("scripts/train.py", f"import sys; sys.path.append('.')\n{script}")
    job = keep(
        "python train.py && python scripts/train.py",
        runtime=runtime,
        archive=tmp_path / "code.zip",
        code={"archive": {"path": "code.zip", "key": "", "sha256": "", "size": 0}},
    )
    assert job.wait().exit_code == 0, job.log
    assert "training" in names and job.log.split() == [f"{name}.sub.utils" for name in names] * 2


def test_heldouts_packages_stay_for_an_isolated_python_and_beside_a_folder_without_code(keep):
    job = keep(
        "mkdir training runs && touch training/utils.py runs/events.log"
        " && python -I -c 'import training; assert training.__file__' && python -c 'import runs.protocol.vocabulary'"
    )
    assert job.wait().exit_code == 0, job.log


def containers_of(job, engine):
    return engine.containers.list(all=True, filters={"label": f"heldout.run={job.assignment.run_id}"})


def test_a_container_has_its_limits_and_label_and_is_removed(keep, engine):
    job = keep("echo ready; sleep 600", runtime="docker", memory_mb=64).wait_for("ready")
    [container] = containers_of(job, engine)
    limits = container.attrs["HostConfig"]
    assert (limits["Memory"], limits["PidsLimit"], limits["NetworkMode"]) == (64 * 2**20, MAX_PROCESSES, "none")
    assert job.provenance["image"]["digest"] == engine.images.get(IMAGE).id
    job.order(stop=StopReason.USER).wait()
    assert containers_of(job, engine) == []


def test_a_container_whose_keeper_was_killed_is_found_by_its_label(keep, engine, monkeypatch):
    job = keep("echo ready; sleep 600", runtime="docker").wait_for("ready")
    job.keeper.kill()
    job.keeper.wait()
    monkeypatch.setenv("DOCKER_HOST", engine.host)
    end_orphaned_job(job.folder, own=False)
    assert job.folder.ending().lost
    assert containers_of(job, engine) == job.processes() == []


def test_a_deadline_holds_while_the_engine_hangs(keep, engine):
    job = keep(f"{STUBBORN} echo ready; sleep 600", runtime="docker", grace_seconds=1).wait_for("ready")
    engine.daemon.send_signal(signal.SIGSTOP)
    try:
        job.order(deadline=Deadline(seconds=job.assignment.elapsed() + 1, reason=StopReason.TIME_LIMIT))
        wait_until(lambda: not job.processes(), timeout=ENGINE_SECONDS / 2)
    finally:
        engine.daemon.send_signal(signal.SIGCONT)
    assert job.wait().stopped == "time_limit"


def test_what_a_container_writes_outside_its_folders_counts_against_the_quota(keep):
    job = keep("head -c 3000000 /dev/zero >/big; sleep 600", runtime="docker", disk_mb=2)
    assert "disk quota" in job.wait().failure


def test_a_gpu_request_reaches_the_engine(keep):
    """The tests' engine has no such GPU, so its refusal is the proof."""
    job = keep("true", runtime="docker", gpu_ids=["GPU-none"])
    assert job.wait().failure.startswith("The container could not be started")
    assert "gpu" in job.log.lower()


def test_an_image_that_cannot_be_pulled_fails_the_run_with_a_sentence(keep, server):
    job = keep("true", runtime="docker", image=f"{server.host}/absent:1")
    assert job.wait().failure.startswith(f"The image {server.host}/absent:1 could not be pulled")
