"""Finding GPUs and naming them to a job. nvidia-smi is scripted, in the formats of NVIDIA's manuals."""

import os

import pytest

from recipes.runtime import worker_labels
from runs.runtimes.environment import cuda_variables, device_of, find_gpus
from runs.runtimes.folder import JobError

CARDS = "0, GPU-aa11, NVIDIA A100-SXM4-40GB, 40960\n1, GPU-bb22, NVIDIA A100-SXM4-40GB, 40960"
LISTING = "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa11)\nGPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bb22)\n"
INSTANCES = "  MIG 3g.20gb     Device  0: (UUID: MIG-cc33)\n  MIG 1g.5gb+me   Device  1: (UUID: MIG-dd44)"


@pytest.fixture
def host(tmp_path, monkeypatch):
    def with_listing(listing):
        script = tmp_path / "nvidia-smi"
        script.write_text(f'#!/bin/sh\n[ "$1" = --list-gpus ] && echo "{listing}" || echo "{CARDS}"\n')
        script.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return with_listing


@pytest.mark.parametrize(
    ("visible", "found"),
    [
        (None, ["GPU-aa11", "MIG-cc33", "MIG-dd44"]),
        ("", []),
        ("-1", []),
        ("GPU-aa", ["GPU-aa11"]),
        ("1", ["MIG-cc33", "MIG-dd44"]),
        ("0, MIG-dd44", ["GPU-aa11", "MIG-dd44"]),
    ],
)
def test_a_worker_finds_the_cards_and_mig_instances_that_it_is_shown(visible, found, host, monkeypatch):
    host(LISTING + INSTANCES)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu["id"] for gpu in find_gpus()] == found


def test_a_mig_instance_has_its_own_memory_and_keeps_its_uuid(host, monkeypatch):
    host(LISTING + INSTANCES)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-cc33")
    assert find_gpus() == [{"id": "MIG-cc33", "name": "NVIDIA A100-SXM4-40GB MIG 3g.20gb", "memory_mb": 19000}]
    assert worker_labels()["device"] == "cuda"
    assert cuda_variables(["MIG-cc33"])["CUDA_VISIBLE_DEVICES"] == "MIG-cc33"
    with pytest.raises(JobError, match="Use the docker runtime"):
        device_of("MIG-cc33")


def test_a_job_gets_indexes_and_the_operators_gpu_settings_but_no_key(host, keep):
    host(LISTING)
    settings = {"VLLM_MAX_TOKENS": "9", "NCCL_DEBUG": "WARN", "PYTORCH_ALLOC_CONF": "x", "VLLM_API_KEY": "secret"}
    script = "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER " + " ".join(f"${name}" for name in settings)
    job = keep(script, gpu_ids=["GPU-bb22"], worker_env=settings)
    job.wait()
    assert job.log == "1 PCI_BUS_ID 9 WARN x\n"
