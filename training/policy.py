"""The model under training, and the device, number format and thread count that it runs with."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from recipes.definition import Trainer
from recipes.runtime import processor_name
from training.workspace import JobFailure

# Past this, threads spend more time synchronising after each small operation than they save on it.
MAX_THREADS = 16

# Left unset, transformers would ask on the terminal whether to run a repository's code, and would fetch and run any
# kernel on the hub that config.json names.
OWN_CODE_ONLY = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}

# Tokens meet only in attention, and the logits are one plain projection. The tests compare each with stock code.
PACKABLE_MODELS = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class Hardware:
    device: str
    dtype: torch.dtype
    threads: int
    name: str
    # Each has a GPU of that name, or that many threads.
    processes: int = 1

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        threads = "" if self.device == "cuda" else f", {self.threads} thread{'s' * (self.threads > 1)}"
        several = f", in each of {self.processes} processes" if self.processes > 1 else ""
        return f"{self.name}, {self.dtype_name}{threads}{several}"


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
    # Emulated bfloat16 is several times slower than float32.
    return Hardware(device, torch.bfloat16 if native else torch.float32, threads, name)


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


@dataclass(frozen=True)
class Policy:
    folder: Path
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    hardware: Hardware

    @property
    def stop_ids(self) -> frozenset[int]:
        declared = (self.model.generation_config, self.model.config, self.tokenizer)
        values = [getattr(each, "eos_token_id", None) for each in declared]
        tokens = [token for value in values for token in (value if isinstance(value, list) else [value])]
        return frozenset(token for token in tokens if token is not None)

    @property
    def context(self) -> int:
        """The most tokens that one conversation can have. A tokenizer that states none gives a huge number."""
        return getattr(self.model.config, "max_position_embeddings", None) or self.tokenizer.model_max_length


def load_policy(folder: Path, hardware: Hardware) -> Policy:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=hardware.dtype, use_safetensors=True, **OWN_CODE_ONLY
        )
    except (OSError, ValueError, SafetensorError) as error:
        cause = "It needs code of its own, which Heldout never runs" if "trust_remote_code" in str(error) else error
        raise JobFailure(f"The model could not be loaded. {str(cause).splitlines()[0][:300].rstrip('.')}.") from error
    if not tokenizer.chat_template:
        raise JobFailure("The model has no chat template. Choose an instruction-tuned one.")
    return Policy(folder, model.to(hardware.device), tokenizer, hardware)


def why_not_packable(config: PreTrainedConfig) -> str | None:
    """Packing puts many sequences in one row and keeps them apart with an attention mask, which other layers ignore."""
    if other := sorted(set(getattr(config, "layer_types", None) or ()) - {"full_attention"}):
        return f"The model has layers other than full attention: {', '.join(other)}."
    if config.model_type not in PACKABLE_MODELS:
        return f"Packed sequences have not been checked for {config.model_type} models."
    return None


def why_stock_update(config: PreTrainedConfig, settings: Trainer) -> str | None:
    """Why the update must be TRL's own. None where the packed one gives the same numbers."""
    if settings.kl_coefficient:
        return "The KL term gives every token a gradient, so nothing can be skipped."
    return why_not_packable(config)
