"""The device, number format and thread count that a job runs with."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from recipes.runtime import SAMPLING_GPUS, processor_name
from training.workspace import JobFailure

# Past this, threads spend more time synchronising after each small operation than they save on it.
MAX_THREADS = 16


@dataclass(frozen=True)
class Hardware:
    device: str
    dtype: torch.dtype
    threads: int
    name: str
    # Each has a GPU of that name, or that many threads.
    processes: int = 1
    # vLLM's own GPUs, as CUDA_VISIBLE_DEVICES names them. With none, the sampler shares the trainer's.
    sampling_gpus: tuple[str, ...] = ()

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        threads = "" if self.device == "cuda" else f", {self.threads} thread{'s' * (self.threads > 1)}"
        several = f", in each of {self.processes} processes" if self.processes > 1 else ""
        apart = f", with {len(self.sampling_gpus)} more for sampling" if self.sampling_gpus else ""
        return f"{self.name}, {self.dtype_name}{threads}{several}{apart}"


def claim_hardware() -> Hardware:
    """Chooses the hardware, and sets torch up for it."""
    threads = _thread_count()
    torch.set_num_threads(threads)
    is_given_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1")
    if is_given_gpu and (fault := gpu_fault()):
        raise JobFailure(f"The run was given a GPU, and is not trained on the CPU at that price. {fault}")
    if torch.cuda.is_available():
        # cuDNN attention builds and keeps a graph for each input shape, and our shapes change at every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        device, name, native = "cuda", torch.cuda.get_device_name(), torch.cuda.is_bf16_supported(False)
    else:
        features = torch.cpu.get_capabilities()
        device, name, native = "cpu", processor_name(), features.get("avx512_bf16") or features.get("amx_bf16")
    # Emulated bfloat16 is several times slower than float32, and float16 overflows in many models' gradients.
    dtype = torch.bfloat16 if native else torch.float32
    processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    sampling = tuple(filter(None, os.environ.get(SAMPLING_GPUS, "").split(",")))
    return Hardware(device, dtype, threads, name, processes, sampling)


@contextmanager
def sharing_cores(hardware: Hardware) -> Iterator[None]:
    """For a trainer and a sampler that work at once. With all the threads each, they would wait at every operation."""
    torch.set_num_threads(max(hardware.threads // 2, 1) if hardware.device == "cpu" else hardware.threads)
    try:
        yield
    finally:
        torch.set_num_threads(hardware.threads)


def gpu_fault() -> str:
    """Why torch cannot compute on a GPU, and what to do. Empty if it can."""
    try:
        torch.ones(1, device="cuda").sum().item()
    except (AssertionError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return (
            f"torch {torch.__version__} cannot use the GPU: {cause}. Install a CUDA build of torch that suits the "
            "driver, or start the worker with an empty CUDA_VISIBLE_DEVICES to offer only its CPU."
        )
    return ""


def _thread_count() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    share = int(os.environ.get("HELDOUT_THREADS") or cores)
    return max(min(cores, allowed, share, MAX_THREADS), 1)
