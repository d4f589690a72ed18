"""What a worker's operator has said about vLLM. Workers read this too, so it imports neither torch nor vLLM."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from recipes.training.failure import JobFailure

CHOICES = ("auto", "vllm", "in-process")
# The sizes of adapter slot that vLLM offers.
RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_PRINT_VERSION = "from importlib import metadata; print(metadata.version('vllm'))"


def sampler_setting() -> str:
    return os.environ.get("HELDOUT_SAMPLER") or "auto"


def named_python() -> str | None:
    """The interpreter of an environment that has vLLM to itself."""
    named = os.environ.get("HELDOUT_VLLM_PYTHON")
    return str(Path(named).expanduser()) if named else None


def vllm_python() -> str:
    return named_python() or sys.executable


def vllm_version() -> str | None:
    """Of the vLLM that a job would start."""
    try:
        if python := named_python():
            query = [python, "-I", "-c", _PRINT_VERSION]
            return subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.strip() or None
        return metadata.version("vllm")
    except (metadata.PackageNotFoundError, OSError, subprocess.SubprocessError):
        return None


def uses_vllm(device: str) -> bool:
    """A vLLM that was asked for and is missing fails the job, where another sampler would hide the mistake."""
    choice, named = sampler_setting(), named_python()
    if choice not in CHOICES:
        raise JobFailure(f"HELDOUT_SAMPLER is {choice!r} on this worker. Set it to one of: {', '.join(CHOICES)}.")
    if choice == "in-process" or (choice == "auto" and device != "cuda"):
        return False
    if named and not Path(named).is_absolute():
        raise JobFailure(f"HELDOUT_VLLM_PYTHON is {named} on this worker, and must be an absolute path.")
    if vllm_version():
        return True
    if named:
        raise JobFailure(f"HELDOUT_VLLM_PYTHON is {named} on this worker, which is not a Python that has vLLM.")
    if choice == "vllm":
        raise JobFailure(
            "HELDOUT_SAMPLER is vllm on this worker, which has no vLLM. Install it, or set HELDOUT_VLLM_PYTHON."
        )
    return False
