"""Choosing vLLM, and what happens when it fails. tests/acceptance/training has the tests on a real server."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import torch

from recipes.runtime import TRAINING_LABEL, worker_labels
from tests.training.jobs import request_for, run
from tests.training.test_resume import run_until
from tests.training.tiny import tiny_policy, tiny_recipe
from training.samplers import vllm_server
from training.samplers.choice import uses_vllm
from training.samplers.tree import TreeSampler
from training.samplers.vllm import GIBIBYTE, gpu_share, server_arguments
from training.workspace import JobFailure, SamplerFailure


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Names a stand-in for the Python of a vLLM environment, which runs these shell lines in place of the server."""

    def install(serve=":", version="0.35.0"):
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\nif [ "$2" = -c ]; then echo {version}; exit; fi\n{serve}\n')
        python.chmod(0o755)
        monkeypatch.setenv("HELDOUT_VLLM_PYTHON", str(python))
        return str(python)

    return install


def wait_until_gone(*pids):
    """In a container nothing may reap an orphan, so a zombie counts as gone."""
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)


@pytest.mark.parametrize(
    ("setting", "on_cuda", "on_cpu"), [("", True, False), ("vllm", True, True), ("in-process", False, False)]
)
def test_vllm_is_the_default_on_cuda_and_a_choice_elsewhere(setting, on_cuda, on_cpu, install, monkeypatch):
    install()
    monkeypatch.setenv("HELDOUT_SAMPLER", setting)
    assert (uses_vllm("cuda"), uses_vllm("cpu")) == (on_cuda, on_cpu)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("HELDOUT_SAMPLER", "vlm", "Set it to one of: auto, vllm, in-process"),
        ("HELDOUT_SAMPLER", "vllm", "which has no vLLM"),
        ("HELDOUT_VLLM_PYTHON", "/nowhere/python", "not a Python that has vLLM"),
        ("HELDOUT_VLLM_PYTHON", sys.executable, "not a Python that has vLLM"),
        ("HELDOUT_VLLM_PYTHON", "vllm/bin/python", "must be an absolute path"),
    ],
    ids=["misspelt", "not installed", "no such file", "another environment", "relative"],
)
def test_a_missing_vllm_is_an_error_only_where_it_was_asked_for(name, value, cause, monkeypatch):
    assert not uses_vllm("cuda")
    monkeypatch.setenv(name, value)
    with pytest.raises(JobFailure, match=cause):
        uses_vllm("cuda")


def test_the_choice_and_vllms_version_count_in_the_runtime_digest(install, monkeypatch):
    digests = []
    for change in (
        lambda: None,
        install,
        lambda: install(version="1"),
        lambda: monkeypatch.setenv("HELDOUT_SAMPLER", "vllm"),
    ):
        change()
        digests.append(worker_labels()[TRAINING_LABEL])
    assert len(set(digests)) == 4


def test_vllm_and_the_trainer_halve_the_gpu_memory_that_the_weights_leave():
    assert gpu_share(8 * GIBIBYTE, 16 * GIBIBYTE, 24 * GIBIBYTE) == 0.5
    assert gpu_share(4 * GIBIBYTE, 20 * GIBIBYTE, 24 * GIBIBYTE, most=6 * GIBIBYTE) == 0.25
    with pytest.raises(JobFailure, match=r"own 8\.0 GiB copy .* has 7\.0 GiB free"):
        gpu_share(8 * GIBIBYTE, 7 * GIBIBYTE, 16 * GIBIBYTE)


def test_a_server_that_does_not_start_fails_the_run_with_its_cause(install, tiny_hub, tmp_path, monkeypatch):
    errors = "echo '(EngineCore) ValueError: No memory for the cache.'; echo 'RuntimeError: See above.'"
    install(f"trap '' TERM; sleep 900 & echo $! >{tmp_path}/child; {errors}; exit 3")
    monkeypatch.setenv("HELDOUT_SAMPLER", "vllm")
    failed = run(tmp_path / "run", request_for())
    assert failed.status == 1
    reason = (failed.folder / "failure").read_text()
    assert reason.startswith("vLLM did not start (exit status 3): ValueError: No memory for the cache. ")
    wait_until_gone(int((tmp_path / "child").read_text()))


def test_the_server_and_its_children_end_with_a_job_that_is_killed(install, tmp_path):
    os.mkfifo(report := tmp_path / "report")
    python = install(f"trap '' TERM; sleep 900 & echo $$ $! $VLLM_RPC_BASE_PATH >{report}; wait")
    code = f"from training.samplers.vllm_server import VllmServer; VllmServer({python!r}, [], {{}})"
    with subprocess.Popen([sys.executable, "-c", code]) as job:
        server, child, sockets = report.read_text().split()
        job.kill()
    wait_until_gone(int(server), int(child))
    assert not Path(sockets).exists()


@pytest.mark.parametrize(
    ("stopped", "error"), [(True, SamplerFailure), (False, SamplerFailure), (False, torch.OutOfMemoryError)]
)
@pytest.mark.slow(but_first=1)
def test_no_whole_step_is_lost_with_the_sampler(stopped, error, tiny_hub, tmp_path, monkeypatch):
    unbroken = run(tmp_path / "unbroken", request_for())

    def die(*_):
        raise error("It stopped during the run.")

    def interrupt():
        monkeypatch.setattr(TreeSampler, "_step", die)
        if stopped:
            signal.raise_signal(signal.SIGTERM)

    step = TreeSampler._step
    broken = run_until(4, interrupt, tmp_path / "broken")
    monkeypatch.setattr(TreeSampler, "_step", step)
    assert (broken.status, (broken.folder / "failure").exists()) == ((143, False) if stopped else (1, True))
    resumed = run(tmp_path / "resumed", request_for(), broken.outputs)
    assert resumed.manifest.provenance["resumed_after_step"] == 3
    assert resumed.manifest.adapter == unbroken.manifest.adapter


def test_a_workers_settings_reach_its_jobs(start_stack):
    stack = start_stack(env={"HELDOUT_SAMPLER": "vllm", "HELDOUT_VLLM_PYTHON": "/opt/vllm/bin/python"})
    launched = stack.api.launch(command=["sh", "-c", "echo $HELDOUT_SAMPLER from $HELDOUT_VLLM_PYTHON"])
    stack.api.wait(launched)
    assert "vllm from /opt/vllm/bin/python" in stack.api.log(launched)


@pytest.mark.parametrize(("temperature", "top_p", "mode"), [(1, 0.9, "raw"), (0.6, 0.9, "processed")])
def test_log_probabilities_come_before_top_p_wherever_vllm_can_give_those(temperature, top_p, mode):
    arguments = server_arguments(tiny_policy(), tiny_recipe(temperature=temperature, top_p=top_p))
    assert f"--logprobs-mode={mode}_logprobs" in arguments


def test_a_request_may_wait_for_as_long_as_others_are_answered(monkeypatch):
    server = object.__new__(vllm_server.VllmServer)
    server._deadlines, now = set(), [0.0]

    async def ask():
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: now[0])
        queued = asyncio.create_task(server._while_it_answers(asyncio.Future()))
        for _ in range(3):
            await server._while_it_answers(asyncio.sleep(0, httpx.Response(200)))
            now[0] += 0.9 * vllm_server.ANSWER_SECONDS
        assert not queued.done()
        now[0] += vllm_server.ANSWER_SECONDS
        with pytest.raises(TimeoutError):
            await queued

    asyncio.run(ask())
