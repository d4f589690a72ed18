"""LoRA adapters: the one that a recipe trains, and saved ones that a job scores or continues."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora.layer import LoraLayer, LoraVariant
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from recipes.definition import Recipe
from training.weights import is_adapter, load_whole
from training.workspace import JobFailure

if TYPE_CHECKING:
    from training.session import Session


def lora_config(recipe: Recipe, model: PreTrainedModel | None = None) -> LoraConfig:
    """On the language model's linear layers.

    PEFT's "all-linear" would add a vision tower, and routers and fused experts in a form that vLLM refuses.
    """
    targets: str | list[str] = "all-linear"
    if model is not None and (model.config.sub_configs or hasattr(model.config, "num_experts_per_tok")):
        linears = {layer for layer in model.get_decoder().modules() if isinstance(layer, nn.Linear)}
        targets = [name for name, layer in model.named_modules() if layer in linears]
    rank, alpha = recipe.trainer.lora_rank, recipe.trainer.lora_alpha
    return LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM")


class InPlaceLora(LoraVariant):
    """Plain LoRA, added by the product itself. PEFT's scaling and adding each take a pass over the layer's output."""

    @staticmethod
    def forward(module: LoraLayer, active_adapter: str, x: Tensor, result: Tensor, **_: object) -> Tensor:
        first = module.lora_A[active_adapter]
        # Autocast would only cast the input back. A sampler's copy of the model runs without it.
        x = x if torch.is_autocast_enabled(x.device.type) else x.to(first.weight.dtype)
        down = first(x).to(result.dtype) * module.scaling[active_adapter]
        up = module.lora_B[active_adapter].weight.T.to(result.dtype)
        return result.baddbmm_(down, up.expand(len(x), -1, -1)) if x.dim() == 3 else result + down @ up


@contextmanager
def sampling_with(session: "Session", folder: Path) -> Iterator[None]:
    """Gives the sampler saved weights. An adapter is then taken off the policy's model. Whole weights stay in it."""
    if not is_adapter(folder):
        load_whole(session.policy.model, folder)
        session.sampler.load_weights(session.policy.model, 0)
        yield
        return
    model = PeftModel.from_pretrained(session.policy.model, str(folder), torch_device=session.policy.hardware.device)
    session.sampler.load_weights(model, 0)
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
