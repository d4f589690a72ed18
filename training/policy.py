"""The model under training."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from recipes.chat_format import PLAIN_TEMPLATE
from recipes.definition import Prompt
from recipes.modalities import modalities_of
from training.chat import Chat, end_of_turn_id
from training.encoder import Encoder
from training.hardware import Hardware
from training.merge import QLORA, model_class, unpacking
from training.processor import load_processor
from training.workspace import JobFailure

# Left unset, transformers would ask on the terminal whether to run a repository's code, and would fetch and run any
# kernel on the hub that config.json names.
OWN_CODE_ONLY = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}

# Tokens meet only in attention, and the logits are one plain projection. The tests compare each with stock code.
PACKABLE_MODELS = ("llama", "qwen2", "qwen3")
# The same holds for their language models, and an image or a sound is attended to as text is.
PACKABLE_WITH_MEDIA = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen2_audio")


@dataclass(frozen=True)
class Policy:
    folder: Path
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    hardware: Hardware
    # Only if the model takes images or audio.
    encoder: Encoder | None = None

    def chat(self, prompt: Prompt) -> Chat:
        return Chat(self.tokenizer, prompt, self.encoder.processor if self.encoder else None)

    def with_model(self, folder: Path, model: PreTrainedModel) -> "Policy":
        """Other whole weights, whose encoders may differ too. They are given the same tokens and pixels."""
        has_encoders = self.encoder and modalities_of(model.config.to_dict())
        encoder = (
            Encoder(model, self.encoder.processor, self.hardware.device) if self.encoder and has_encoders else None
        )
        return replace(self, folder=folder, model=model, encoder=encoder)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        declared = (self.model.generation_config, self.model.config, self.tokenizer)
        values = [getattr(each, "eos_token_id", None) for each in declared]
        tokens = [token for value in values for token in (value if isinstance(value, list) else [value])]
        return frozenset(token for token in (*tokens, end_of_turn_id(self.tokenizer)) if token is not None)

    @property
    def context(self) -> int:
        """The most tokens that one conversation can have. A tokenizer that states none gives a huge number."""
        config = self.model.config.get_text_config()
        return getattr(config, "max_position_embeddings", None) or self.tokenizer.model_max_length


def load_model(folder: Path, with_encoders: bool = False, **options: Any) -> PreTrainedModel:
    kind = model_class(AutoConfig.from_pretrained(folder, trust_remote_code=False), with_encoders)
    return kind.from_pretrained(folder, use_safetensors=True, **OWN_CODE_ONLY, **unpacking(folder) | options)


def load_like(model: PreTrainedModel, folder: Path, **options: Any) -> PreTrainedModel:
    return load_model(folder, model.config.get_text_config() is not model.config, dtype=model.dtype, **options)


def _in_4_bits(folder: Path, hardware: Hardware, with_encoders: bool) -> PreTrainedModel:
    config = BitsAndBytesConfig(**QLORA, bnb_4bit_compute_dtype=hardware.dtype)
    options = {"dtype": hardware.dtype, "quantization_config": config, "device_map": {"": hardware.device}}
    model = load_model(folder, with_encoders, **options)
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # It would repack the weights for inference, after which they cannot be trained through.
            layer.support_avx512bf16_for_cpu = False
    return model


def load_policy(
    folder: Path, hardware: Hardware, method: str = "lora", on_host: bool = False, with_encoders: bool = False
) -> Policy:
    """`on_host` leaves a model that is not quantised in the host's memory."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if method == "qlora":
            model = _in_4_bits(folder, hardware, with_encoders)
        else:
            model = load_model(folder, with_encoders, dtype=hardware.dtype)
        processor = load_processor(folder, model.config, tokenizer)
    except (OSError, ValueError, SafetensorError) as error:
        cause = "It needs code of its own, which Heldout never runs" if "trust_remote_code" in str(error) else error
        raise JobFailure(f"The model could not be loaded. {str(cause).splitlines()[0][:300].rstrip('.')}.") from error
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    model = model if on_host else model.to(hardware.device)
    return Policy(folder, model, tokenizer, hardware, Encoder(model, processor, hardware.device) if processor else None)


def why_not_packable(config: PreTrainedConfig) -> str | None:
    """Packing puts many sequences in one row and keeps them apart with an attention mask, which other layers ignore."""
    if other := sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - {"full_attention"}):
        return f"The model has layers other than full attention: {', '.join(other)}."
    if config.model_type not in (*PACKABLE_MODELS, *PACKABLE_WITH_MEDIA):
        return f"Packed sequences have not been checked for {config.model_type} models."
    return None
