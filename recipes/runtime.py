"""What a worker would run a recipe with, as its labels, and what a recipe needs of them.

Workers import this, so it imports neither torch nor vLLM.
"""

import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from environments.adapters.hosts import AddressRefused, check_settings
from environments.adapters.registry import BUILT_IN, ENTRY_POINTS, adapter_named, built_in_adapters
from environments.graders.spec import GraderSpec, MathPart, PythonPart, TestsPart
from environments.host import process
from environments.packages.archive import package_in
from recipes.definition import TaskSource
from runs.protocol.text import digest_of
from runs.runtimes.environment import find_gpus, nvidia_smi

TRAINING_LABEL = "training"
SANDBOX_LABEL = "sandbox"
# A job sets it for itself, when it divides its GPUs.
SAMPLING_GPUS = "HELDOUT_SAMPLING_GPUS"
REQUIRED_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers", "reasoning-gym")
ADAPTER_LIBRARIES = {adapter.name: adapter.libraries[0] for adapter in built_in_adapters() if adapter.libraries}
# Where they are installed, their versions decide grades and tokens too.
OTHER_LIBRARIES = (*ADAPTER_LIBRARIES.values(), "bitsandbytes", "math-verify", "openenv", "pint")
# PEFT and TRL import bitsandbytes, which on some CPUs would fetch code from the hub and run it. This sends it nowhere.
NO_HUB_KERNELS = {"LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}"}
# transformers would do the same for some architectures.
NO_HUB_KERNELS |= {"USE_HUB_KERNELS": "0"}
ROOT = Path(__file__).parent.parent
# The files that can change a job's tasks, tokens or grades. A test holds this list to the job's imports.
JOB_SOURCES = (
    "training/**/*.py",
    "recipes/chat_format.py",
    "recipes/compile.py",
    "recipes/definition.py",
    "recipes/memory.py",
    "recipes/modalities.py",
    "recipes/runtime.py",
    "recipes/side_by_side.py",
    "environments/adapters/**/*.py",
    "environments/adapters/**/*.json",
    "environments/check/*.py",
    "environments/episodes.py",
    "environments/graders/**/*.py",
    "environments/harbor/**/*.py",
    "environments/harnesses/**/*.py",
    "environments/harnesses/bridge/*.js",
    "environments/harnesses/data/*.toml",
    "environments/host/*.py",
    "environments/media.py",
    "environments/packages/archive.py",
    "environments/packages/store.py",
    "environments/task_sets/stored.py",
    "environments/splits.py",
    "runs/evidence/record.py",
    "runs/evidence/selection.py",
    "runs/evidence/sides.py",
    "runs/evidence/task_text.py",
    "runs/protocol/*.py",
    "runs/runtimes/*.py",
)

# The sizes of adapter slot that vLLM offers.
VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PRINT_VERSION = "from importlib import metadata; print(metadata.version('vllm'))"


def worker_labels() -> dict[str, str]:
    """The device. With the training libraries, also the adapters and sandbox at hand, and the runtime's digest."""
    libraries = library_versions()
    # Even if torch cannot use it. The job then fails and says why, where it would train on the CPU at the GPU's price.
    gpu = next((gpu["name"] for gpu in find_gpus()), None)
    labels = {"device": "cuda" if gpu else "cpu"}
    if libraries.keys() >= set(REQUIRED_LIBRARIES):
        labels |= _adapter_labels(libraries) | ({SANDBOX_LABEL: "bubblewrap"} if process.is_available() else {})
        runtime = {"libraries": libraries, "hardware": gpu or processor_name(), "source": source_digest()}
        labels[TRAINING_LABEL] = digest_of(runtime | {"sampler": sampler_setting(), "labels": labels})
        # For the plan of a job's memory. They change no result, so they are not in the digest.
        labels |= {"memory_mb": str(_host_memory() // 2**20), "dtype": "bfloat16" if _has_bfloat16(gpu) else "float32"}
        labels["sampler"] = "vllm" if gpu and samples_with_vllm() else "in-process"
    return labels


def _host_memory() -> int:
    with suppress(OSError, ValueError):
        return min(int(Path("/sys/fs/cgroup/memory.max").read_text()), psutil.virtual_memory().total)
    return psutil.virtual_memory().total


def _has_bfloat16(gpu: str | None) -> bool:
    if gpu:
        return not nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader").startswith(("5.", "6.", "7."))
    with suppress(OSError):
        return bool({"avx512_bf16", "amx_bf16"} & set(Path("/proc/cpuinfo").read_text().split()))
    return False


def adapter_label(adapter: str) -> str:
    return f"adapter {adapter}"


def _adapter_labels(libraries: dict[str, str]) -> dict[str, str]:
    """The version of each adapter that not every worker has."""
    versions = {entry.name: entry.dist.version for entry in metadata.entry_points(group=ENTRY_POINTS) if entry.dist}
    versions |= {adapter: libraries[name] for adapter, name in ADAPTER_LIBRARIES.items() if name in libraries}
    versions |= {each.name: "built in" for each in built_in_adapters() if each.programs and each.has_programs()}
    return {adapter_label(adapter): version for adapter, version in versions.items()}


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in (*REQUIRED_LIBRARIES, *OTHER_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    if vllm := vllm_version():
        versions["vllm"] = vllm
    return versions


def source_digest() -> str:
    paths = [path for pattern in JOB_SOURCES for path in ROOT.glob(pattern)]
    return digest_of({str(path.relative_to(ROOT)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths})


def processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def unmet_need(
    source: TaskSource, grader: GraderSpec, labels: Mapping[str, str], folders: Collection[str]
) -> str | None:
    """Why a worker with these labels and input folders cannot host the environment."""
    adapter = adapter_named(source.adapter)
    if adapter_label(adapter.name) not in labels:
        if adapter.libraries:
            return f"No online worker has {adapter.libraries[0]}. Install the `{adapter.name}` extra on one."
        if adapter.programs:
            return f"No online worker has {' and '.join(adapter.programs)}. Install them on one, and restart it."
        if adapter.name not in BUILT_IN and not package_in(source.settings):
            return f"No online worker has the adapter {adapter.name}. Install its package on one."
    if (adapter.package or package_in(source.settings)) and SANDBOX_LABEL not in labels:
        return "A package runs only in a sandbox, and no online worker has one. Install bubblewrap on one."
    if adapter.folder and adapter.folder not in folders:
        return f"No online worker offers its data. Add {adapter.folder}=/path to HELDOUT_INPUT_FOLDERS on one."
    if adapter.needs_sandbox and SANDBOX_LABEL not in labels:
        return "Its episodes need a sandbox, and no online worker has one. Install bubblewrap on one."
    if _executes_code(source, grader) and SANDBOX_LABEL not in labels:
        return "Its grading executes code, and no online worker has a sandbox. Install bubblewrap on one."
    try:
        check_settings(source.settings)
    except AddressRefused as refusal:
        return str(refusal)
    return None


def _executes_code(source: TaskSource, grader: GraderSpec) -> bool:
    family = adapter_named(source.adapter).family(source.name)
    scorer = family is not None and family.executes_replies
    return scorer or any(isinstance(part, MathPart | PythonPart | TestsPart) for part in grader.parts)


def sampler_setting() -> str:
    return os.environ.get("HELDOUT_SAMPLER") or "auto"


def samples_with_vllm() -> bool:
    """On a GPU."""
    return sampler_setting() != "in-process" and vllm_version() is not None


def named_python() -> str | None:
    """The interpreter of an environment that has vLLM to itself: the operator's, or that of `make install`."""
    if named := os.environ.get("HELDOUT_VLLM_PYTHON"):
        return str(Path(named).expanduser())
    home = Path(sys.prefix, "vllm")
    return str(home / "bin/python") if (home / "installed").exists() else None


def vllm_python() -> str:
    return named_python() or sys.executable


def vllm_version() -> str | None:
    """The version of the vLLM that a job would start."""
    try:
        if python := named_python():
            query = [python, "-I", "-c", _PRINT_VERSION]
            return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.strip() or None
        return metadata.version("vllm")
    except (metadata.PackageNotFoundError, OSError, subprocess.SubprocessError):
        return None
