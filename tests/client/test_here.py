"""`heldout run --here` and `heldout sync`, against a real console."""

import json
import shutil
import signal
import sys
from pathlib import Path

import requests

from tests.support.commands import HELDOUT, ROOT, run_command
from tests.support.stack import SIGN_IN_LINK, is_alive, sign_in
from tests.support.waiting import wait_until

EVENT = '{"kind": "task_completed", "phase": "baseline", "task_id": "%s", "outcome": "passed"}'
ATTEMPT = "import heldout\nwith heldout.attempt('baseline', 'same') as a: a.result(passed=True)\n"
UNTIDY = r"""
import json, os
def event(task, outcome="passed", **more):
    fields = {"kind": "task_completed", "phase": "baseline", "task_id": task, "outcome": outcome}
    return json.dumps(fields | more).encode()
os.write(1, b"before\0after \xff\r 50%heldout.event " + event("bar", reward=float("nan")) + b"\r\n")
os.write(2, b"nodus.rl_event " + event(7, "failed", output="\0\ud800") + b"\n")
os.write(1, b"heldout.event " + event(7, "passed") + b"\nheldout.event {oops\n")
with open(os.environ["HELDOUT_EVENTS"], "ab") as file:
    file.write(event("huge", output='"\\' * 3_000_000) + b"\n" + event("after") + b"\n" + event("unended"))
os.write(1, b"last line, no newline")
"""


def outputs_of(stack, run_id):
    return {row["path"]: stack.api.get(row["url"]).text for row in stack.api.rows(f"runs/{run_id}/outputs/")}


def slurm(job, rank=None, restart=0):
    step = {} if rank is None else {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2"}
    return {"SLURM_JOB_ID": str(job), "SLURM_NTASKS": "2", "SLURM_RESTART_COUNT": str(restart), **step}


def test_untidy_output_arrives_whole(shell, stack):
    run = shell.json("run", "--here", "--config", "lr=3e-4", "--", sys.executable, "-c", UNTIDY)
    assert (run["status"], run["cost"], run["config"]) == ("succeeded", None, {"lr": 0.0003})
    assert run["events"] == {"accepted": 5, "duplicates": 0, "rejected": 2}
    huge = next(row for row in stack.api.rows(f"runs/{run['id']}/attempts/") if row["task_id"] == "huge")
    assert "trace was dropped" in huge["note"]
    log = stack.api.get(f"runs/{run['id']}/logs/").content
    assert log.startswith(b"before\0after \xff\r 50%\n")
    assert log.endswith(b"last line, no newline")
    assert not list(shell.spools.glob("*/job.json"))


def test_it_exits_as_the_command_does_and_gives_its_reason(shell):
    failing = "import heldout, sys; heldout.fail('No data.'); sys.exit(7)"
    run = shell.json("run", "--here", "--", sys.executable, "-S", "-c", failing, status=7)
    assert (run["status"], run["exit_code"], run["reason"]) == ("failed", 7, "No data.")
    assert "could not be started" in shell.json("run", "--here", "--", "no-such-program", status=127)["reason"]
    assert "SIGKILL" in shell.json("run", "--here", "--", "kill -9 $$", status=137)["reason"]


def test_checkpoints_arrive_live_and_stop_ends_every_process(shell, stack, tmp_path):
    (tmp_path / "private").write_text("not the job's")
    shell.write(
        "job.sh",
        """mkdir out; printf one >out/1; ln -s ../../private out/link; ln -s ../.. out/up
        setsid sh -c 'trap "" TERM; echo $$ >stray; exec sleep 600' &
        trap 'printf two >out/2; rm out/1; exit 0' TERM
        echo "token $HELDOUT_TOKEN"; sleep 600 & wait""",
    )
    patterns = ["--output", "out/**", "--output", "out/up/private"]
    process = shell.start("run", "--here", *patterns, "--grace-seconds", "3", "--", "sh", "job.sh")
    run_id, stray = shell.run_id_of(process), int(shell.wait_for_file("stray"))
    stack.api.wait_for_log(run_id, "token [secret]")
    assert wait_until(lambda: outputs_of(stack, run_id)) == {"out/1": "one"}
    assert shell.json("stop", run_id[:8], "--follow")["reason"] == "user"
    assert "stopped by a user" in shell.end(process, 1).stderr
    assert outputs_of(stack, run_id) == {"out/2": "two"}
    assert not is_alive(stray)


def test_a_crash_in_the_middle_of_a_save_keeps_the_save_before_and_no_credentials(shell, stack):
    shell.write(".env", "KEY=mine")
    line = "mkdir c; printf old >c/a; printf old >c/b; until [ -e ../go ]; do sleep 0.1; done; rm c/*; printf n >c/a"
    process = shell.start("run", "--here", "--output", "**", "--", f"{line}; exit 3")
    run_id = shell.run_id_of(process)
    wait_until(lambda: len(outputs_of(stack, run_id)) == 2)
    shell.write("../go", "")
    told = shell.end(process, 3).stderr
    assert outputs_of(stack, run_id) == {"c/a": "old", "c/b": "old", "_unfinished/c/a": "n"}
    assert ("in mid-save" in told, ".env was not stored" in told) == (True, True)


def test_ctrl_c_stops_the_run(shell, stack):
    process = shell.start("run", "--here", "--", "echo 1 >ready; exec sleep 600", preexec_fn=heed_ctrl_c)
    run_id = shell.run_id_of(process)
    shell.wait_for_file("ready")
    process.send_signal(signal.SIGINT)
    shell.end(process, 130)
    assert stack.api.run(run_id)["status"] == "stopped"


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_offline_jobs_are_spooled_and_synced_once(shell, stack, no_console, tmp_path):
    for word in ("first", "second"):
        line = f"printf {word} >model; echo {word}; echo 'heldout.event {EVENT % word}'"
        spooled = shell.json("run", "--here", "--output", "model", "--", line, env=no_console)
    assert spooled["id"] is None
    shell.heldout("sync", env=no_console, status=4)
    shutil.copytree(shell.spools, tmp_path / "copy")
    delivered = shell.json("sync")
    assert [each["id"] for each in shell.json("sync", tmp_path / "copy")] == [each["id"] for each in delivered]
    for word, each in zip(("first", "second"), delivered, strict=True):
        run = stack.api.run(each["id"])
        assert (run["status"], run["events"]) == ("succeeded", {"accepted": 1, "duplicates": 0, "rejected": 0})
        assert (stack.api.log(run), outputs_of(stack, run["id"])) == (f"{word}\n", {"model": word})
    assert shell.json("sync") == []


def test_a_large_undelivered_output_outlives_the_next_job(offline, no_console):
    line = f"printf first >model; truncate -s {2**28 + 1} model"
    spool = offline.json("run", "--here", "--output", "model", "--", line, env=no_console)["spool"]
    offline.write("model", "second")
    copy = Path(spool, "outputs", "model")
    with copy.open("rb") as file:
        assert (file.read(5), copy.stat().st_size) == (b"first", 2**28 + 1)
    copy.unlink()


def test_sync_keeps_the_spool_and_fails_while_an_output_is_out_of_reach(shell, stack, no_console):
    full_disk = "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=10)"
    program = ["-c", f"{full_disk}; import heldout.__main__"]
    command = ["run", "--here", "--output", "*", "--", "printf 1 >a; printf weights >b; printf weights >c"]
    assert "c could not be copied" in shell.heldout(*command, program=program, env=no_console).stderr
    moved = (shell.folder / "b").rename(shell.folder.parent / "b")
    shell.write("c", "another job's")
    told = shell.heldout("sync", status=2).stderr
    assert all(words in told for words in ("b was not stored", "c was not stored", "--allow-missing"))
    moved.rename(shell.folder / "b")
    assert "b was not stored" not in shell.heldout("sync", status=2).stderr
    [run] = shell.json("sync", "--allow-missing")
    assert (run["status"], outputs_of(stack, run["id"])) == ("succeeded", {"a": "1", "b": "weights"})
    assert "c was not stored" in stack.api.log(run["id"])


def test_a_silent_job_can_be_synced_twice(shell, no_console, tmp_path):
    shell.heldout("run", "--here", "--", "true", env=no_console)
    shutil.copytree(shell.spools, tmp_path / "copy")
    assert shell.json("sync")[0]["id"] == shell.json("sync", tmp_path / "copy")[0]["id"]


def test_a_silent_job_is_not_told_to_wrap_itself(shell, stack):
    silent, unwrapped = shell.json("run", "--here", "--", "true"), stack.api.post("runs/", json={"external": True})
    session = requests.Session()
    sign_in(session, SIGN_IN_LINK.search(stack.heldout("adduser", "owner").stdout)[0])
    assert "The job printed nothing." in session.get(f"{stack.url}/runs/{silent['id']}/").text
    assert "No log was sent." in session.get(f"{stack.url}/runs/{unwrapped.json()['id']}/").text


def test_a_login_node_syncs_and_stops_a_job_that_has_no_connection(shell, stack, no_console):
    process = shell.start("run", "--here", "--", "echo working; exec sleep 600", env=no_console)
    assert process.stdout.readline() == "working\n"
    [live] = shell.json("sync")
    assert (live["status"], live["delivered"], stack.api.log(live["id"])) == ("running", False, "working\n")
    stack.api.stop(live["id"])
    shell.json("sync")
    assert "heldout sync" in shell.end(process, 143).stderr
    assert [(each["id"], each["status"]) for each in shell.json("sync")] == [(live["id"], "stopped")]


def test_events_and_outputs_outlive_a_killed_wrapper(shell, stack):
    line = f"echo $$ >pid; until [ -e go ]; do sleep 0.1; done; echo '{EVENT % 'late'}' >>$HELDOUT_EVENTS"
    process = shell.start("run", "--here", "--output", "pid", "--", line)
    run_id, pid = shell.run_id_of(process), int(shell.wait_for_file("pid"))
    wait_until(lambda: list(shell.spools.glob("*/sent.json")))
    (shell.folder / "pid").unlink()
    process.kill()
    process.wait()
    assert not shell.json("sync")[0]["delivered"]
    shell.write("go", "")
    wait_until(lambda: not is_alive(pid))
    assert shell.json("sync")[0]["status"] == "lost"
    assert stack.api.run(run_id)["phases"]["baseline"]["passed"] == 1
    assert outputs_of(stack, run_id) == {"pid": f"{pid}\n"}


def test_a_job_outlives_an_outage_and_loses_nothing(shell, stack, relay):
    report = f"printf 'step %s\\nheldout.event {EVENT}\\n' $n $n"
    line = f"for n in 1 2 3; do until [ -e $n ]; do sleep 0.1; done; {report}; done"
    process = shell.start("run", "--here", "--", line, env={"HELDOUT_URL": relay.url})
    run_id = shell.run_id_of(process)
    shell.write("1", "")
    stack.api.wait_for_log(run_id, "step 1")
    relay.spoil = lambda answer: b""
    shell.write("2", "")
    assert "The job goes on" in process.stderr.readline()
    relay.spoil = lambda answer: answer
    assert "answers again" in process.stderr.readline()
    shell.write("3", "")
    shell.end(process)
    assert stack.api.run(run_id)["events"] == {"accepted": 3, "duplicates": 0, "rejected": 0}
    assert stack.api.log(run_id) == "step 1\nstep 2\nstep 3\n"


def test_ranks_and_a_requeue_share_one_run(shell, stack, tmp_path):
    script = (
        ATTEMPT + "import os, time\nprint('at', 'work')\ntime.sleep(600 * (os.environ['SLURM_RESTART_COUNT'] == '0'))"
    )
    command = ["run", "--here", "--", sys.executable, "-S", "-c", script]
    first = [shell.start(*command, env=slurm(tmp_path, rank)) for rank in (0, 1)]
    [run_id] = {shell.run_id_of(process) for process in first}
    for process in first:
        assert process.stdout.readline() == "at work\n"
        process.terminate()
        shell.end(process, 143)
    assert stack.api.run(run_id)["status"] == "lost"
    shell.heldout(*command, env=slurm(tmp_path, 1, restart=1))
    assert stack.api.run(run_id)["status"] == "running"
    shell.heldout(*command, env=slurm(tmp_path, 0, restart=1))
    run = stack.api.run(run_id)
    assert (run["status"], run["events"]) == ("succeeded", {"accepted": 8, "duplicates": 0, "rejected": 0})
    assert sorted(stack.api.log(run).splitlines()) == ["[rank 0] at work"] * 2 + ["[rank 1] at work"] * 2


def test_a_restart_delivers_what_the_interrupted_start_could_not(shell, stack, no_console, tmp_path):
    first = f"echo one >first; echo old >model; echo 'heldout.event {EVENT % 'first'}'; kill $PPID; sleep 600"
    command = ["run", "--here", "--job-key", tmp_path, "--output", "*", "--"]
    shell.heldout(*command, first, env=no_console, status=143)
    run = shell.json(*command, f"rm first; echo new >model; echo 'heldout.event {EVENT % 'second'}'")
    assert (run["status"], run["phases"]["baseline"]["passed"]) == ("succeeded", 2)
    assert outputs_of(stack, run["id"]) == {"first": "one\n", "model": "new\n"}
    assert shell.json("sync") == []


def test_outside_slurm_ranks_meet_by_a_key(shell, tmp_path):
    command = ["run", "--here", "--job-key", tmp_path, "--ranks", "2", "--"]
    assert "RANK" in shell.heldout(*command, "exit 0", status=2).stderr
    assert shell.json(*command, "exit 1", env={"RANK": "1"}, status=1)["status"] == "running"
    assert shell.json(*command, "exit 0", env={"RANK": "0"})["reason"] == "Rank 1: The command exited with status 1."


def test_one_command_repeated_in_an_allocation_makes_separate_runs(shell, tmp_path):
    command = ["run", "--here", "--", "until [ -e go ]; do sleep 0.1; done"]
    side_by_side = [shell.start(*command, env=slurm(tmp_path)) for _ in range(2)]
    ids = {shell.run_id_of(process) for process in side_by_side}
    shell.write("go", "")
    assert all("succeeded" in shell.end(process).stderr for process in side_by_side)
    assert len(ids | {shell.json(*command, env=slurm(tmp_path))["id"]}) == 3


def test_a_launch_that_can_never_be_accepted_does_not_start_the_job(shell):
    for options, cause in [(["--task-target", "0"], "Task target"), (["--output", "../x"], "inside this folder")]:
        assert cause in shell.heldout("run", "--here", *options, "--", "touch", "ran", status=2).stderr
    assert not (shell.folder / "ran").exists()
    assert shell.json("sync") == []


def test_the_sbatch_example(shell, stack, tmp_path):
    """There is no Slurm here: `srun` is a script that starts two tasks with Slurm's variables."""
    srun = shell.write(
        "bin/srun", '#!/bin/sh\nfor n in 0 1; do SLURM_PROCID=$n SLURM_STEP_NUM_TASKS=2 "$@" & done; wait'
    )
    srun.chmod(0o755)
    srun.with_name("heldout").symlink_to(HELDOUT)
    env = shell.env | slurm(tmp_path) | {"SLURM_JOB_NAME": "grpo", "PATH": f"{srun.parent}:{shell.env['PATH']}"}
    job = [sys.executable, "-S", "-c", ATTEMPT]
    done = run_command("bash", ROOT / "examples/slurm.sbatch", *job, env=env, cwd=shell.folder)
    [run] = json.loads(shell.heldout("ls", "--json", tmp_path).stdout)
    assert (run["status"], run["phases"]["baseline"]["passed"]) == ("succeeded", 2), done.stderr
