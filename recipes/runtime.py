"""What a worker would run a recipe with. It is read without importing torch, so that workers stay small."""

import hashlib
import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from environments.adapters.registry import ENTRY_POINTS, built_in_adapters
from environments.host import sandbox
from recipes.training.vllm_settings import sampler_setting, vllm_version
from runs.protocol.digests import digest_of

TRAINING_LABEL = "training"
SANDBOX_LABEL = "sandbox"
REQUIRED_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers", "reasoning-gym")
ADAPTER_LIBRARIES = {adapter.name: adapter.libraries[0] for adapter in built_in_adapters() if adapter.libraries}
# Where they are installed, their versions decide grades and tokens too.
OTHER_LIBRARIES = (*ADAPTER_LIBRARIES.values(), "math-verify", "openenv", "pint")
ROOT = Path(__file__).parent.parent
JOB_SOURCES = (
    "recipes/training/**/*.py",
    "recipes/candidate.py",
    "recipes/compile.py",
    "recipes/definition.py",
    "recipes/warm_start.py",
    "environments/adapters/**/*.py",
    "environments/check/*.py",
    "environments/episodes.py",
    "environments/graders/**/*.py",
    "environments/harbor/**/*.py",
    "environments/harnesses/**/*.py",
    "environments/harnesses/data/*.toml",
    "environments/host/*.py",
    "environments/task_sets/stored.py",
    "environments/splits.py",
)


def worker_labels() -> dict[str, str]:
    """The device. With the training libraries, also the adapters and sandbox at hand, and the runtime's digest."""
    libraries = library_versions()
    # Even if torch cannot use it. The job then fails and says why, where it would train on the CPU at the GPU's price.
    gpu = _gpu_name()
    labels = {"device": "cuda" if gpu else "cpu"}
    if libraries.keys() >= set(REQUIRED_LIBRARIES):
        labels |= _adapter_labels(libraries) | ({SANDBOX_LABEL: "bubblewrap"} if sandbox.is_available() else {})
        runtime = {"libraries": libraries, "hardware": gpu or processor_name(), "source": source_digest()}
        labels[TRAINING_LABEL] = digest_of(runtime | {"sampler": sampler_setting(), "labels": labels})
    return labels


def adapter_label(adapter: str) -> str:
    return f"adapter {adapter}"


def _adapter_labels(libraries: dict[str, str]) -> dict[str, str]:
    """The version of each adapter that not every worker has."""
    versions = {entry.name: entry.dist.version for entry in metadata.entry_points(group=ENTRY_POINTS) if entry.dist}
    versions |= {adapter: libraries[name] for adapter, name in ADAPTER_LIBRARIES.items() if name in libraries}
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


def _gpu_name() -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if visible in ("", "-1"):
        return None
    query = ["nvidia-smi", f"--id={visible}", "--query-gpu=name", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.strip() or None
    except (OSError, subprocess.SubprocessError):
        return None
