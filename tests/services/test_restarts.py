"""Stopping leaves nothing behind, and the next start has everything."""

import signal

import psutil
import pytest

from console.services.folder import try_lock
from console.services.postgres import bundled_binaries
from tests.support.stack import is_alive
from tests.support.waiting import wait_until

SAVES_ON_SIGTERM = "trap 'echo saved > state.txt; exit' TERM; setsid sleep 600 & echo started; wait"
IGNORES_SIGTERM = "trap '' TERM; echo started; sleep 600"
PAUSES_IN_A_RESTART = """
import pathlib, sys, time
if "--restarted" in sys.orig_argv:
    (paused := pathlib.Path(__file__).with_name("paused")).touch()
    while paused.exists():
        time.sleep(0.05)
"""


def assert_gone(processes, stack):
    assert [process for process in processes if is_alive(process.pid)] == []
    assert stack.processes() == []


def test_embedded_mode_keeps_its_data_through_ctrl_c_and_leaves_no_process(new_stack, consoles):
    # Too long and too odd for a socket's path, and under a folder that Postgres's own account cannot enter.
    stack = new_stack(embedded=True, folder=consoles.root / f"my données {'x' * 100}").start()
    assert stack.pid("redis") is None
    assert bundled_binaries()[0].parent.name in psutil.Process(stack.pid("postgres")).exe()
    finished = stack.api.wait(stack.api.launch(command=["echo", "kept"]))
    assert finished["status"] == "succeeded"
    running = stack.api.launch(command=SAVES_ON_SIGTERM, outputs=["state.txt"])
    stack.api.wait_for_log(running, "started")
    token, processes = stack.token, [*stack.processes(), *psutil.Process(stack.process.pid).children(recursive=True)]

    assert stack.stop() == 0
    assert_gone(processes, stack)
    assert "Traceback" not in stack.process.output

    stack.start()
    assert stack.token == token
    assert stack.api.run(finished)["status"] == "succeeded"
    assert "kept" in stack.api.log(finished)
    assert stack.api.run(running)["status"] in ("stopped", "failed")
    [output] = stack.api.rows(f"runs/{running['id']}/outputs/")
    assert stack.api.get(output["url"]).text == "saved\n"
    assert len(stack.api.rows("workers/")) == 1


def test_a_killed_up_is_taken_over_with_its_job_and_a_second_ctrl_c_does_not_wait(start_stack):
    stack = start_stack()
    run = stack.api.launch(command=IGNORES_SIGTERM, grace_seconds=600)
    stack.api.wait_for_log(run, "started")
    orphans = [stack.pid(part) for part in ("postgres", "redis", "web", "worker")]
    stack.process.kill()
    stack.process.wait()

    stack.start()
    assert not any(map(is_alive, orphans))
    assert stack.api.run(run)["status"] == "running"
    processes = stack.processes()
    assert "sleep" in [process.name() for process in processes]

    def pressed_until_it_ends():
        return stack.process.poll() is not None or stack.process.ctrl_c()

    wait_until(pressed_until_it_ends, what="heldout up to end")
    assert_gone(processes, stack)


@pytest.mark.slow
def test_a_backup_begun_during_a_restart_waits_for_it(start_stack, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PAUSES_IN_A_RESTART)
    stack = start_stack("--no-worker", env={"PYTHONPATH": str(tmp_path)})
    stack.process.send_signal(signal.SIGUSR1)
    stack.process.wait_for((tmp_path / "paused").exists)
    assert try_lock(stack.folder / "lock") is None
    backup = stack.foreground("backup", tmp_path / "backup")
    (tmp_path / "paused").unlink()
    assert backup.wait(180) == 0, backup.output
    stack.process.wait_for(lambda: stack.process.output.count("Ready.") == 2)
    stack.process.kill()
    stack.process.wait()
    # No part has inherited it, so the next `up` could take over.
    try_lock(stack.folder / "lock").close()


def test_ctrl_c_stops_a_job_whose_worker_has_just_died(start_stack):
    stack = start_stack()
    stack.api.wait_for_log(stack.api.launch(command=SAVES_ON_SIGTERM), "started")
    processes = stack.processes()
    stack.kill("worker")
    assert stack.stop() == 0
    assert_gone(processes, stack)


def test_ctrl_c_during_the_first_start_leaves_a_folder_that_works(new_stack):
    stack = new_stack("--no-worker", fresh=True)
    first = stack.foreground("up", "--port", 0)
    first.wait_for(lambda: list(stack.folder.glob("postgres*")))
    first.terminate()
    assert first.wait(180) == 0
    assert stack.processes() == []
    assert stack.start().api.rows("runs/") == []
