"""LoRA adapters: the one that a recipe trains, and saved ones that a job scores or continues."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft import LoraConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from recipes.definition import Recipe
from training.workspace import JobFailure

if TYPE_CHECKING:
    from training.session import Session


def lora_config(recipe: Recipe) -> LoraConfig:
    rank, alpha = recipe.trainer.lora_rank, recipe.trainer.lora_alpha
    return LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")


@contextmanager
def sampling_with(session: "Session", folder: Path) -> Iterator[None]:
    """Gives the sampler a saved adapter, and afterwards takes it off the policy's model."""
    model = PeftModel.from_pretrained(session.policy.model, str(folder), torch_device=session.policy.hardware.device)
    session.sampler.use_adapter(model)
    yield
    model.unload()


@torch.no_grad()
def continue_from(model: PeftModel, folder: Path) -> None:
    """Makes a fresh adapter compute what a saved one does."""
    saved = weights_under(model.peft_config["default"], folder)
    fresh = {name.replace(".default", ""): weight for name, weight in model.named_parameters() if "lora_" in name}
    if saved.keys() != fresh.keys():
        raise JobFailure("The adapter to continue was trained on other layers than this model has.")
    for name, weight in fresh.items():
        weight[: len(saved[name])] = saved[name]


def weights_under(config: LoraConfig, folder: Path) -> dict[str, Tensor]:
    """A saved adapter's weights for another alpha and a rank no lower. What the rank adds starts with no effect."""
    own = LoraConfig.from_pretrained(str(folder))
    if own.r > config.r:
        raise JobFailure(f"The adapter to continue has rank {own.r}, so lora_rank cannot be {config.r}.")
    scale = (own.lora_alpha / own.r) / (config.lora_alpha / config.r)
    return {
        name: functional.pad(weight * scale, (0, config.r - own.r)) if "lora_B" in name else weight
        for name, weight in load_file(folder / SAFETENSORS_WEIGHTS_NAME).items()
    }
