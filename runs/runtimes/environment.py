"""A job's environment variables and GPUs. Variables come from an allow-list, so none of the console's gets in."""

import csv
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import heldout
from runs.protocol.spec import RunSpec
from runs.protocol.vocabulary import Runtime
from runs.runtimes.folder import Assignment, JobError, RunFolder
from runs.runtimes.processes import RUN_VARIABLE

DOWNLOADS = ("HF_ENDPOINT", "HF_HUB_*_TIMEOUT", "HF_HUB_DISABLE_*", "HF_HUB_ENABLE_*", "HF_HUB_OFFLINE")
LOCALE = ("LANG", "LANGUAGE", "LC_*", "TZ")
CERTIFICATES = ("SSL_CERT_*", "*_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "PIP_CERT")
PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy")
LIBRARIES = ("LD_LIBRARY_PATH", "CUDA_HOME")
GPU_SETTINGS = ("NCCL_*", "TORCH_NCCL_*", "GLOO_*", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# For managed runs. One is a path on the host, so sandboxes get neither.
SAMPLER = ("HELDOUT_SAMPLER", "HELDOUT_VLLM_PYTHON")
ENVIRONMENTS = ("HELDOUT_ENVIRONMENT_HOSTS", "HELDOUT_CHROMIUM")
# The operator's own package index, for the environments that uv makes.
INDEX = ("UV_DEFAULT_INDEX", "PIP_INDEX_URL")
# Where a job keeps the files of the sandboxes that it opens.
ROLLOUTS_VARIABLE = "HELDOUT_ROLLOUTS"
# The console's data folder, which those sandboxes must not show.
PRIVATE_VARIABLE = "HELDOUT_PRIVATE"
# Whether tasks get the network that they declare.
TASK_NETWORK_VARIABLE = "HELDOUT_TASK_NETWORK"
HARBOR_VERSION = "0.25.0"
# On a run's containers, networks and volumes, and on those of one of its trials.
RUN_LABEL, TRIAL_LABEL = "heldout.run", "heldout.trial"
DEFAULTS = {
    "PYTHONUNBUFFERED": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}
_MIG = re.compile(r"MIG (\S+\.(\d+)gb\S*) +Device +\d+: \(UUID: (MIG-[^)]+)\)")
# A profile's name rounds its memory up: 1g.5gb has 4,864 MiB, and 7g.80gb about 81,000.
MB_PER_MIG_GB = 950


def inherited(*patterns: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in patterns)}


def host_variables(*first: str) -> dict[str, str]:
    """For a job that uses the host's programs. The folders in `first` lead its PATH."""
    path = os.pathsep.join((*first, os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)))
    return {"PATH": path, **inherited(*LOCALE, *CERTIFICATES, *LIBRARIES)}


def vllm_variables() -> dict[str, str]:
    """Some name paths on the host, so sandboxes get none. The key of the operator's own server is no setting."""
    return {name: value for name, value in inherited("VLLM_*").items() if not re.search("KEY|SECRET|TOKEN$", name)}


def worker_model_cache() -> dict[str, str]:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return {"HF_HOME": str(caches / "huggingface"), **inherited("HF_HOME", "HF_HUB_CACHE")}


def harness_folder() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    return Path(os.environ.get("HELDOUT_HARNESSES") or data / "heldout/harnesses").resolve()


def harbor_folder() -> Path:
    return (harness_folder() / "programs").resolve() / f"harbor-{HARBOR_VERSION}"


def harbor_command(module: str, *arguments: str) -> list[str]:
    """Runs a module of ours in Harbor's Python. Ours come last, since they may lie among another Python's libraries."""
    ours = [str(Path(__file__).parents[2]), str(Path(heldout.__file__).parents[1])]
    start = f"import runpy, sys; sys.path += {ours!r}; runpy.run_module({module!r}, run_name='__main__')"
    return [str(harbor_folder() / "bin/python"), "-I", "-c", start, *arguments]


def rollout_variables(spec: RunSpec, folder: RunFolder) -> dict[str, str]:
    """For a job that opens sandboxes."""
    if not spec.rollout_runtime:
        return {}
    engine = ("DOCKER_*", "HELDOUT_DOCKER_NETWORK") if spec.rollout_runtime == Runtime.DOCKER else ()
    provider = [f"{spec.cloud_sandbox.upper()}_*"] if spec.cloud_sandbox else []
    places = {"HELDOUT_HARNESSES": str(harness_folder()), ROLLOUTS_VARIABLE: str(folder.temporary)}
    return places | inherited(TASK_NETWORK_VARIABLE, *engine, *provider)


def job_environment(
    assignment: Assignment,
    folder: RunFolder,
    secrets: dict[str, str],
    base: dict[str, str],
    seen_as: Callable[[Path], str] = str,
) -> dict[str, str]:
    """`base` is what the runtime adds, and `seen_as` gives a path as the job sees it."""
    spec, cache = assignment.spec, seen_as(assignment.cache)
    places = {"HOME": seen_as(folder.home), "XDG_CACHE_HOME": cache, "HF_HOME": f"{cache}/huggingface"}
    # A login is saved in HF_HOME unless it is told otherwise, and a job may share that with the operator or its team.
    places["HF_TOKEN_PATH"] = f"{places['HOME']}/.huggingface/token"
    chosen = DEFAULTS | inherited(*DOWNLOADS, *GPU_SETTINGS) | places | base | spec.env | secrets
    return chosen | {
        RUN_VARIABLE: str(assignment.run_id),
        "HELDOUT_EVENTS": seen_as(folder.events_file),
        "HELDOUT_FAILURE": seen_as(folder.failure_file),
        "HELDOUT_SPEC": seen_as(folder.job_file),
        "HELDOUT_INPUTS": seen_as(folder.inputs),
        "HELDOUT_THREADS": str(assignment.threads),
        "PYTHONPATH": os.pathsep.join(filter(None, (chosen.get("PYTHONPATH"), seen_as(folder.client)))),
        **({} if spec.resume is None else {"HELDOUT_RESUME": seen_as(folder.resume)}),
    }


def find_gpus() -> list[dict[str, Any]]:
    """The NVIDIA GPUs and MIG instances, within the worker's own CUDA_VISIBLE_DEVICES if it has one.

    An id is a UUID, which CUDA and Docker both take and which no reordering changes.
    """
    visible, instances = os.environ.get("CUDA_VISIBLE_DEVICES"), _mig_instances()
    names = list(filter(None, (visible or "").replace(" ", "").split(",")))
    found: list[dict[str, Any]] = []
    for index, uuid, name, memory in _cards():
        whole: dict[str, Any] = {"id": uuid, "name": name, "memory_mb": int(memory) if memory.isdigit() else None}
        parts = [
            {"id": own, "name": f"{name} MIG {profile}", "memory_mb": int(gigabytes) * MB_PER_MIG_GB}
            for profile, gigabytes, own in instances.get(uuid, [])
        ]
        # CUDA takes an index, a UUID or the start of one.
        is_named = visible is None or index in names or uuid.startswith(tuple(names))
        found += [gpu for gpu in parts or [whole] if is_named or str(gpu["id"]).startswith(tuple(names))]
    return found


def cuda_variables(gpu_ids: Sequence[str]) -> dict[str, str]:
    """Names GPUs by index, since DeepSpeed and older vLLM fail on UUIDs. On a host with MIG, indexes are ambiguous."""
    indexes = {uuid: index for index, uuid, *_ in _cards()} if gpu_ids and not _mig_instances() else {}
    # In the order that nvidia-smi counts them.
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if gpu_ids else {}
    return order | {"CUDA_VISIBLE_DEVICES": ",".join(indexes.get(gpu, gpu) for gpu in gpu_ids)}


def device_of(gpu_id: str) -> str:
    if gpu_id.startswith("MIG-"):
        raise JobError("A bubblewrap sandbox cannot be confined to one MIG instance. Use the docker runtime.")
    if found := re.search(r"Minor Number\s*:\s*(\d+)", nvidia_smi("--query", f"--id={gpu_id}")):
        return f"/dev/nvidia{found[1]}"
    raise JobError(f"The device of the GPU {gpu_id} could not be found with nvidia-smi.")


def _cards() -> list[list[str]]:
    table = nvidia_smi("--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits")
    return list(csv.reader(table.splitlines(), skipinitialspace=True))


def _mig_instances() -> dict[str, list[tuple[str, str, str]]]:
    """The profile, gigabytes and UUID of each, by the UUID of its card. Only this listing has them."""
    _, *parts = re.split(r"\(UUID: (GPU-[^)]+)\)", nvidia_smi("--list-gpus"))
    listed = {card: _MIG.findall(text) for card, text in zip(parts[::2], parts[1::2], strict=True)}
    return {card: instances for card, instances in listed.items() if instances}


def nvidia_smi(*arguments: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
