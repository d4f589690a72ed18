"""The one place where a job's sampler is chosen."""

from pathlib import Path

import torch

from recipes.definition import Recipe
from recipes.runtime import named_python, sampler_setting, vllm_version
from training.policy import Policy
from training.samplers.base import Sampler
from training.samplers.continuous import ContinuousSampler, is_batchable
from training.samplers.generate import GenerateSampler
from training.samplers.model import is_written_out
from training.samplers.tree import TreeSampler
from training.samplers.vllm import VllmSampler, planned_room
from training.workspace import SCRATCH, JobFailure

CHOICES = ("auto", "vllm", "in-process")
# For a step of the sampler and some cache.
LEAST_BYTES = 2 * 2**30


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


def open_sampler(policy: Policy, recipe: Recipe, outputs: Path) -> Sampler:
    """Call it before PEFT wraps the model, and close what it returns."""
    if uses_vllm(policy.hardware.device):
        return VllmSampler(policy, recipe, outputs / SCRATCH / "vllm")
    if policy.hardware.device == "cpu" and is_written_out(policy.model.config):
        return TreeSampler(policy.model, policy.context, policy.encoder)
    if policy.hardware.device == "cuda" and is_batchable(policy.model.config):
        return ContinuousSampler(policy.model, policy.context, cache_share(policy, recipe))
    return GenerateSampler(policy.model, policy.context, policy.encoder)


def cache_share(policy: Policy, recipe: Recipe) -> float:
    """Of the GPU's free memory: half, or less if the update needs more than the rest."""
    free, total = torch.cuda.mem_get_info()
    own_weights = policy.model.get_memory_footprint() if recipe.trainer.method == "full" else 0
    room = max(planned_room(policy, recipe, total, is_vllm=False) - own_weights, LEAST_BYTES)
    return float(min(room / free, 0.5))
