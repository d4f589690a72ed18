"""Saves and loads trained weights: a LoRA adapter, or a whole model."""

import shutil
from copy import deepcopy
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from recipes.definition import Model
from training.merge import copy_processor, model_class
from training.policy import OWN_CODE_ONLY, Policy, load_like


def is_adapter(folder: Path) -> bool:
    return (folder / SAFETENSORS_WEIGHTS_NAME).is_file()


def dense_weight(layer: nn.Linear) -> Tensor:
    """With 4-bit weights expanded."""
    return dequantize_module_weight(layer).detach()


def save_weights(model: nn.Module, folder: Path, policy: Policy, base: Model) -> None:
    """As a user downloads them. An adapter's configuration names its base model on the hub."""
    if not isinstance(model, PeftModel):
        save_whole(policy, folder)
        return
    model.save_pretrained(str(folder))
    (folder / "README.md").unlink()
    config = PeftConfig.from_pretrained(str(folder))
    config.base_model_name_or_path, config.revision = base.id, base.revision
    config.save_pretrained(str(folder))


def save_whole(policy: Policy, folder: Path) -> None:
    """An ordinary model, in the number format that it is sampled in. Its weights are one file, which one hash names."""
    model, dtype = policy.model, policy.hardware.dtype
    config = deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        plain = model_class(config, with_encoders=True).from_config(config, dtype=dtype, **OWN_CODE_ONLY)
    own, names = model.state_dict(keep_vars=True), list(plain.state_dict())
    # By identity, so that tied weights stay one tensor.
    saved: dict[int, Tensor] = {}
    for name in names:
        layer = model.get_submodule(name.rpartition(".")[0])
        weight = dense_weight(layer) if hasattr(own[name], "quant_state") else own[name].detach()
        saved.setdefault(id(own[name]), weight.to("cpu", dtype if weight.dim() > 1 else weight.dtype))
    plain.save_pretrained(folder, state_dict={name: saved[id(own[name])] for name in names}, max_shard_size=2**60)
    policy.tokenizer.save_pretrained(folder, save_jinja_files=False)
    if config.get_text_config() is not config:
        copy_processor(policy.folder, folder)
    if (policy.folder / GENERATION_CONFIG_NAME).is_file():
        shutil.copyfile(policy.folder / GENERATION_CONFIG_NAME, folder / GENERATION_CONFIG_NAME)


def load_whole(model: PreTrainedModel, folder: Path) -> None:
    """By way of a second model, because some architectures name their weights differently on disk."""
    model.load_state_dict(load_like(model, folder).state_dict())
