"""What a checkpoint is, judged by the names of its files. Nothing here loads one."""

from collections.abc import Collection
from typing import Literal

CANDIDATE_INPUT = "candidate"
ADAPTER_CONFIG, ADAPTER_FILE, MODEL_CONFIG = "adapter_config.json", "adapter_model.safetensors", "config.json"
# No pickles and no code.
_LOADABLE = (".json", ".safetensors", ".txt", ".model", ".jinja")
_PICKLED = ("adapter_model.bin", "pytorch_model")

Kind = Literal["adapter", "model"]


class NotACheckpoint(ValueError):
    """The message is a clause that follows the checkpoint's name."""


def is_loaded(name: str) -> bool:
    return name.endswith(_LOADABLE) and not name.startswith((".", "optimizer", "trainer_state"))


def kind_of(names: Collection[str]) -> Kind:
    """A folder that holds both is an adapter, as it is to transformers."""
    if ADAPTER_CONFIG in names and ADAPTER_FILE in names:
        return "adapter"
    whole = any(name.startswith("model") and name.endswith(".safetensors") for name in names)
    if whole and MODEL_CONFIG in names and ADAPTER_CONFIG not in names:
        return "model"
    if any(name.startswith(_PICKLED) for name in names) and not whole:
        raise NotACheckpoint("holds its weights as a pickle, which can run code. Save it again as safetensors")
    raise NotACheckpoint(
        f"is not a checkpoint. An adapter has {ADAPTER_CONFIG} and {ADAPTER_FILE}, "
        f"and a whole model has {MODEL_CONFIG} and model*.safetensors"
    )
