import os
import signal

import pytest
from celery import Celery

from runs.actions.launch import WAKE_TASK
from tests.support.jobs import SAVES, outputs_of
from tests.support.waiting import wait_until

NVIDIA_SMI = '#!/bin/sh\necho "0, GPU-a, Test card, 81559"; echo "1, GPU-b, Test card, [N/A]"\n'


@pytest.fixture
def second(fragile, tmp_path):
    """Starts another worker, which has an input folder and is told by a scripted nvidia-smi that it has two GPUs."""
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HELDOUT_INPUT_FOLDERS": f"tools={tmp_path}"}
    started = []

    def start():
        started.append(fragile.start_worker("--slots", "3", env=env | {"CUDA_VISIBLE_DEVICES": "0,1"}))
        return started[-1]

    yield start
    for worker in started:
        worker.send_signal(signal.SIGQUIT)
        worker.wait(120)


def test_two_workers_that_are_woken_again_and_again_start_each_run_once_and_share_no_gpu(fragile, count, second):
    api = fragile.api
    second()
    workers = api.rows("workers/")
    for worker in workers:
        assert api.patch(f"workers/{worker['id']}/", json={"draining": True}).ok
    contested = count()
    note = "echo $CUDA_VISIBLE_DEVICES $(ls $HELDOUT_INPUTS/tools/nvidia-smi) >&2"
    pair = count(note, gpus=2, inputs=[{"name": "tools", "folder": "tools"}])
    single = count(gpus=1)
    assert "draining" in api.run(contested.run)["waiting_for"]
    fragile.sql("UPDATE runs_worker SET draining = false")
    with Celery(broker=f"redis+socket://{fragile.folder}/sockets/redis", set_as_current=False, fixups=[]) as broker:
        for worker in workers * 10:
            broker.send_task(WAKE_TASK, queue=f"worker.{worker['id']}", task_id="the-same-task")

    contested.under_way().finish()
    pair.under_way()
    assert wait_until(lambda: api.log(pair.run)).startswith("0,1 /")
    assert api.run(single.run)["waiting_for"] == "Waiting for a free GPU."
    pair.finish()
    single.under_way().finish()
    assert [job.ended()["status"] for job in (contested, pair, single)] == ["succeeded"] * 3
    assert api.run(single.run)["provenance"]["gpus"] == ["GPU-a"]


def test_a_worker_that_is_stopped_during_an_outage_leaves_no_process_and_delivers_on_its_return(fragile, count, second):
    worker = second()
    job = count(SAVES, gpus=1).under_way()
    watchers = [job.supervisor(), job.keeper()]
    with fragile.outage("postgres"):
        job.outlive(1)
        worker.ctrl_c()
        assert worker.wait(120) == 0
        assert not set(watchers) & set(fragile.processes())
    wait_until(lambda: fragile.api.get("workers/").ok)
    assert second().name == worker.name
    run = job.ended()
    assert (run["status"], run["reason"]) == ("stopped", "shutdown")
    assert list(outputs_of(fragile.api, run)) == ["checkpoint"]
