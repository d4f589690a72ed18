"""Which models take images or audio. It needs no torch, so that planning can ask."""

from collections.abc import Mapping
from typing import Any, Literal

Modality = Literal["image", "audio"]

# By `model_type`. The tests compare each with stock code. A family that joins its encoder in another way, as by
# cross-attention, would run here without an error and see nothing.
FAMILIES: dict[str, tuple[str, tuple[Modality, ...]]] = {
    "idefics3": ("SmolVLM", ("image",)),
    "qwen2_5_vl": ("Qwen2.5-VL", ("image",)),
    "qwen3_vl": ("Qwen3-VL", ("image",)),
    "qwen3_5": ("Qwen3.5", ("image",)),
    "gemma3": ("Gemma 3", ("image",)),
    "gemma4": ("Gemma 4", ("image", "audio")),
    "qwen2_audio": ("Qwen2-Audio", ("audio",)),
}
NOUNS = {"image": "images", "audio": "audio"}
NO_MEDIA_IN_DISTILLATION = "Distillation takes text only. Have the teacher teach a warm start instead."
_ENCODERS = {"image": "vision_config", "audio": "audio_config"}


def modalities_of(config: Mapping[str, Any]) -> tuple[Modality, ...]:
    _, kinds = FAMILIES.get(str(config.get("model_type")), ("", ()))
    return tuple(kind for kind in kinds if config.get(_ENCODERS[kind]))


def cannot_take(model: str, kind: str) -> str:
    *others, last = (name for name, kinds in FAMILIES.values() if kind in kinds)
    return (
        f"These tasks have {NOUNS[kind]}, which Heldout cannot give to {model}. "
        f"Choose a {', '.join(others)} or {last} model that takes {NOUNS[kind]}."
    )
