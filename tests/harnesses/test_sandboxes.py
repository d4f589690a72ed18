import socket
import subprocess
import sys
from dataclasses import replace
from uuid import uuid4

import psutil
import pytest

from environments.harnesses.backends import open_sandbox
from environments.harnesses.definition import SandboxLimits
from environments.harnesses.sandbox import SandboxSpec
from tests.support.waiting import wait_until

HOLDER = """
import sys
from environments.harnesses.sandbox import SandboxSpec
from environments.harnesses.backends import open_sandbox
with open_sandbox(SandboxSpec()) as sandbox:
    sandbox.run(sys.argv[1], 600)
"""


@pytest.fixture
def spec(monkeypatch, tmp_path):
    monkeypatch.setenv("HELDOUT_ROLLOUTS", str(tmp_path))
    return SandboxSpec()


def sleeper():
    seconds = str(10**6 + uuid4().int % 10**6)

    def alive():
        return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", seconds]]

    return f"sleep {seconds}", alive


def test_a_sandbox_has_nothing_of_the_hosts_and_keeps_files_but_no_process(spec, monkeypatch, tmp_path):
    monkeypatch.setenv("A_SECRET", "of-the-worker")
    (tmp_path / "private").write_text("of-the-worker")
    sleep, alive = sleeper()
    with socket.create_server(("127.0.0.1", 0)) as ours, open_sandbox(spec) as sandbox:
        seen = sandbox.run(f"env; cat {tmp_path}/private /proc/1/environ /proc/net/tcp", 120).output
        assert "of-the-worker" not in seen
        assert f":{ours.getsockname()[1]:04X}" not in seen
        assert sandbox.run("ls -A ~; tail -n +2 /proc/net/route", 120).output == ""
        sandbox.write({"/app/in/a.txt": b"\xff one"})
        assert sandbox.run(f"cp in/a.txt b.txt; setsid {sleep} >/dev/null 2>&1 & exit 3", 120).exit_code == 3
        assert not alive()
        assert (sandbox.read("/app/b.txt"), sandbox.read("/app/none")) == (b"\xff one", None)
    assert [path.name for path in tmp_path.iterdir()] == ["private"]


def test_the_consoles_data_is_hidden_even_among_the_hosts_programs(monkeypatch):
    monkeypatch.setenv("HELDOUT_PRIVATE", "/usr/share")
    with open_sandbox(SandboxSpec()) as sandbox:
        assert sandbox.run("ls -A /usr/share; ls -d /usr/bin", 120).output == "/usr/bin\n"


def test_a_link_left_in_a_sandbox_leads_nowhere_on_the_host(spec, tmp_path):
    (tool := tmp_path / "a" / "tool").mkdir(parents=True)
    (outside := tmp_path / "outside").mkdir()
    (outside / "reward").write_text("1")
    with open_sandbox(replace(spec, mounts={"/home/a/tool": tool})) as sandbox:
        sandbox.run(f"ln -s {outside}/reward reward; mv /home/a /home/b && ln -s {outside} /home/a", 120)
        assert sandbox.run("mv /etc /a || mv /heldout /b || mv /sys /c", 120).exit_code != 0
        assert sandbox.read("/app/reward") is None
    assert [path.name for path in outside.iterdir()] == ["reward"]


def test_a_command_is_ended_at_its_time_and_disk_limits(spec):
    sleep, alive = sleeper()
    with open_sandbox(replace(spec, limits=SandboxLimits(disk_mb=2))) as sandbox:
        assert sandbox.run(f"{sleep} & {sleep}", 0.5).limit == "its time limit of 0.5 s"
        assert not alive()
        assert sandbox.run(f"head -c 3000000 /dev/zero > big; {sleep}", 120).limit == "its disk limit of 2 MiB"


def test_a_command_is_held_to_its_memory_and_processes(spec):
    with open_sandbox(replace(spec, limits=SandboxLimits(memory_mb=32, processes=16))) as sandbox:
        hungry = sandbox.run("x=$(head -c 60000000 /dev/zero | tr '\\0' x); sleep 100; echo ${#x}", 90)
        many = sandbox.run("for n in $(seq 30); do sleep 100 & done; wait", 90)
    assert (hungry.limit, many.limit) == ("its memory limit of 32 MiB", "its limit of 16 processes")


def test_no_sandbox_outlasts_a_crash_of_its_job(spec):
    sleep, alive = sleeper()
    with subprocess.Popen([sys.executable, "-c", HOLDER, sleep]) as job:
        wait_until(alive)
        job.kill()
    wait_until(lambda: not alive())
