"""What every runtime has to do alike."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from runs.protocol.vocabulary import StopReason
from runs.runtimes.folder import Deadline
from tests.support.jobs import SAVES, STUBBORN
from tests.support.waiting import wait_until

EVENT = '{"kind": "metric", "values": {"%s": 1}}'
ENDLESS = f"{STUBBORN} echo ready; sleep 600"


def test_a_job_gets_its_surroundings_and_reports_three_ways(keep, runtime, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "a.txt").write_text("from the operator\n")
    script = f"""
        set -e
        cat prepared "$HELDOUT_INPUTS/data/a.txt" "$HELDOUT_SPEC" "$PYTHONPATH/heldout/__init__.py"
        echo "colour=$COLOUR token=$TOKEN length=${{#TOKEN}}"
        echo 'heldout.event {EVENT % "out"}'
        echo 'heldout.event {EVENT % "err"}' >&2
        echo '{EVENT % "file"}' >>"$HELDOUT_EVENTS"
        echo weights >"$XDG_CACHE_HOME/model"
        env
    """
    job = keep(
        script,
        runtime=runtime,
        setup_command=["sh", "-c", "echo set up first >prepared"],
        env={"COLOUR": "blue"},
        secrets={"TOKEN": "hunter2-hunter2"},
        folders={"data": tmp_path / "corpus"},
        job={"config": {"rate": 3}},
        worker_env={"AWS_SECRET_ACCESS_KEY": "the-workers-own"},
    )
    ending = job.wait()
    assert (ending.exit_code, ending.failure, ending.stopped, ending.lost) == (0, None, None, None), job.log
    for expected in ("set up first", "from the operator", '"rate": 3', "colour=blue token=[secret] length=15"):
        assert expected in job.log
    for private in ("hunter2", "the-workers-own", "DATABASE_URL", os.environ["HELDOUT_SECRET_KEY"]):
        assert private not in job.log
    assert {name for event in job.events for name in event["values"]} == {"out", "err", "file"}
    assert (tmp_path / "cache" / "model").read_text() == "weights\n"
    assert job.provenance["runtime"] == runtime


def test_a_trainer_behind_a_wrapper_script_gets_to_save(keep, runtime):
    trainer = "trap 'sleep 0.5; echo saved >checkpoint; exit' TERM; echo ready; while :; do sleep 0.1; done"
    job = keep(f'sh -c "{trainer}"; echo unreachable', runtime=runtime, grace_seconds=120).wait_for("ready")
    assert job.order(stop=StopReason.USER).wait().stopped == "user"
    assert (job.folder.work / "checkpoint").read_text() == "saved\n"


def test_a_job_that_ignores_sigterm_and_detaches_a_child_is_gone_at_its_deadline(keep, runtime):
    job = keep(ENDLESS, runtime=runtime, grace_seconds=1).wait_for("ready")
    assert len(job.processes()) >= 2
    deadline = Deadline(seconds=job.assignment.elapsed() + 1.5, reason=StopReason.SPENDING_LIMIT)
    ending = job.order(deadline=deadline).wait()
    assert ending.stopped == "spending_limit"
    assert ending.exit_code == 128 + signal.SIGKILL
    assert "the spending limit is nearly reached" in job.log


def test_what_a_finished_command_leaves_running_is_ended(keep, runtime):
    job = keep("setsid env -i sh -c 'trap \"\" TERM; exec sleep 987' &", runtime=runtime, grace_seconds=0)
    ending = job.wait()
    assert (ending.exit_code, ending.failure) == (0, None)
    assert ["sleep", "987"] not in [each.info["cmdline"] for each in psutil.process_iter(["cmdline"])]


def test_the_kernel_ends_a_job_whose_keeper_is_killed(keep, runtime):
    _kill_keeper(keep(ENDLESS, runtime=runtime))


def test_the_kernel_ends_a_plain_process_of_a_worker_that_is_not_root(keep):
    # The keeper's user is 1000 and has no capability, though its files are still ours.
    ordinary = ["unshare", "--map-user=1000", "--map-group=1000"]
    job = keep(f"id -u; bwrap --unshare-all --ro-bind / / --proc /proc echo nested; {ENDLESS}", under=ordinary)
    _kill_keeper(job)
    assert job.log == "1000\nnested\nready\n"


def test_without_namespaces_the_kernel_still_ends_the_process_group(keep, tmp_path):
    (tmp_path / "unshare").symlink_to("/bin/false")
    host = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    _kill_keeper(keep("trap '' TERM; sleep 600 & echo ready; wait", worker_env=host))
    job = keep(f"{SAVES}; echo ready; while :; do sleep 0.1; done", worker_env=host).wait_for("ready")
    job.order(stop=StopReason.USER).wait()
    assert (job.folder.work / "checkpoint").exists()


def _kill_keeper(job):
    assert len(job.wait_for("ready").processes()) >= 2
    wait_until(job.folder.last_alive)
    job.keeper.kill()
    wait_until(lambda: not job.processes(), timeout=30, what="the job to end")


@pytest.mark.parametrize("runtime", ["process", "bubblewrap"])
def test_a_job_starts_with_no_signal_ignored(keep, runtime):
    job = keep(["grep", "SigIgn", "/proc/self/status"], runtime=runtime)
    job.wait()
    assert int(job.log.split()[1], 16) & 0x7FFFFFFF == 0


@pytest.mark.parametrize("shares_models", [True, False])
def test_a_job_gets_no_saved_hub_login(keep, tmp_path, shares_models):
    for home in (tmp_path / "operators", tmp_path / "cache/huggingface"):
        home.mkdir(parents=True)
        (home / "token").write_text("hf_saved_earlier")
    script = "from huggingface_hub import get_token; print(get_token())"
    worker = {"HF_HOME": str(tmp_path / "operators"), "HF_TOKEN": "hf_the_workers"}
    job = keep(["{python}", "-c", script], shares_models=shares_models, worker_env=worker)
    job.wait()
    assert job.log == "None\n"


def test_a_full_disk_quota_ends_the_job(keep, runtime):
    job = keep("head -c 3000000 /dev/zero >big; sleep 600", runtime=runtime, disk_mb=2)
    assert job.wait().failure == "The job wrote more than its disk quota of 2 MiB."


def test_a_memory_limit_ends_the_job(keep, runtime):
    job = keep("(head -c 200000000 /dev/zero && sleep 600) | tail", runtime=runtime, memory_mb=32, grace_seconds=0)
    assert job.wait().failure == "The job used more than its memory limit of 32 MiB."


@pytest.mark.parametrize(
    ("command", "fields", "failure"),
    [
        ("exit 3", {}, "The command exited with code 3."),
        ("kill -9 $$", {}, "The command exited with code 137 (SIGKILL)."),
        ("echo 'No model.' >$HELDOUT_FAILURE; exit 1", {}, "No model."),
        ("echo $KEY >$HELDOUT_FAILURE; exit 1", {"secrets": {"KEY": "hunter2-hunter2"}}, "[secret]"),
        ("ln -s /etc/passwd $HELDOUT_FAILURE; exit 1", {}, "The command exited with code 1."),
        ("echo never", {"setup_command": ["sh", "-c", "exit 4"]}, "The set-up command exited with code 4."),
        (["no-such-program"], {}, "The command 'no-such-program' could not be started: No such file or directory."),
    ],
)
def test_a_failure_is_explained(keep, command, fields, failure):
    job = keep(command, **fields)
    assert job.wait().failure == failure
    assert job.log == f"[heldout] {failure}\n"


def test_a_deadline_that_has_passed_starts_nothing_and_bills_no_more_than_it(keep):
    job = keep("touch ran", deadline=Deadline(seconds=0.01, reason=StopReason.TIME_LIMIT))
    ending = job.wait()
    assert (ending.stopped, ending.seconds, ending.exit_code) == ("time_limit", 0.01, None)
    assert not (job.folder.work / "ran").exists()
    assert "The command was never started" in job.log


def test_a_job_that_needs_nothing_from_storage_does_not_wait_for_django(claimed):
    folder = claimed("touch ran")
    link = "import pathlib; from workers.supervisor import link; link.START_SECONDS = 3600"
    start = f"link.KeeperLink(link.RunFolder(pathlib.Path({str(folder.root)!r})), start=True).wait()"
    subprocess.run([sys.executable, "-c", f"{link}; {start}"], check=True, timeout=180)
    assert (folder.work / "ran").exists()


@pytest.mark.parametrize(("report", "spool"), [("echo line", "log"), ('echo {} >>"$HELDOUT_EVENTS"', "events")])
def test_a_waiting_supervisor_is_woken_by_output_and_by_the_end(claimed, report, spool):
    folder = claimed(f"{report}; until [ -e heard ]; do sleep 0.1; done")
    supervisor = f"""
import pathlib; from workers.supervisor import link; link.START_SECONDS = 3600
folder = link.RunFolder(pathlib.Path({str(folder.root)!r}))
keeper = link.KeeperLink(folder, start=True)
keeper.wait_for_output(3600)
assert folder.{spool}.size()
(folder.work / "heard").touch()
keeper.wait()
for _ in range(3):
    keeper.wait_for_output(3600)
"""
    subprocess.run([sys.executable, "-c", supervisor], check=True, timeout=180)


def test_a_job_does_not_outlive_its_supervisor(keep):
    job = keep(ENDLESS, grace_seconds=0).wait_for("ready")
    job.keeper.stdin.close()
    assert "supervisor died" in job.wait().lost


def test_a_shutdown_gives_the_grace_period_until_the_worker_lets_go(keep):
    job = keep(ENDLESS, grace_seconds=3600).wait_for("ready")
    lock = job.folder.announce_shutdown()
    wait_until(job.folder.stopping.exists)
    assert job.processes()
    os.close(lock)
    assert job.wait().stopped == "shutdown"
    assert "the worker is shutting down" in job.log


def test_a_job_sees_only_the_gpus_that_it_was_given(keep):
    script, worker = 'echo "[$CUDA_VISIBLE_DEVICES]"', {"CUDA_VISIBLE_DEVICES": "0,1,2"}
    jobs = [keep(script, gpu_ids=ids, env=worker, worker_env=worker) for ids in ([], ["GPU-a", "GPU-c"])]
    assert [job.wait() and job.log for job in jobs] == ["[]\n", "[GPU-a,GPU-c]\n"]
