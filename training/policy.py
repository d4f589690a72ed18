"""The model under training."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from recipes.chat_format import PLAIN_TEMPLATE
from training.chat import end_of_turn_id
from training.hardware import Hardware
from training.merge import QLORA, unpacking
from training.workspace import JobFailure

# Left unset, transformers would ask on the terminal whether to run a repository's code, and would fetch and run any
# kernel on the hub that config.json names.
OWN_CODE_ONLY = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}

# Tokens meet only in attention, and the logits are one plain projection. The tests compare each with stock code.
PACKABLE_MODELS = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class Policy:
    folder: Path
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    hardware: Hardware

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


def load_model(folder: Path, **options: Any) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(
        folder, use_safetensors=True, **OWN_CODE_ONLY, **unpacking(folder) | options
    )


def _in_4_bits(folder: Path, hardware: Hardware) -> PreTrainedModel:
    config = BitsAndBytesConfig(**QLORA, bnb_4bit_compute_dtype=hardware.dtype)
    model = load_model(folder, dtype=hardware.dtype, quantization_config=config, device_map={"": hardware.device})
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # It would repack the weights for inference, after which they cannot be trained through.
            layer.support_avx512bf16_for_cpu = False
    return model


def load_policy(folder: Path, hardware: Hardware, method: str = "lora", on_host: bool = False) -> Policy:
    """`on_host` leaves a model that is not quantised in the host's memory."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = _in_4_bits(folder, hardware) if method == "qlora" else load_model(folder, dtype=hardware.dtype)
    except (OSError, ValueError, SafetensorError) as error:
        cause = "It needs code of its own, which Heldout never runs" if "trust_remote_code" in str(error) else error
        raise JobFailure(f"The model could not be loaded. {str(cause).splitlines()[0][:300].rstrip('.')}.") from error
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    return Policy(folder, model if on_host else model.to(hardware.device), tokenizer, hardware)


def why_not_packable(config: PreTrainedConfig) -> str | None:
    """Packing puts many sequences in one row and keeps them apart with an attention mask, which other layers ignore."""
    if other := sorted(set(getattr(config, "layer_types", None) or ()) - {"full_attention"}):
        return f"The model has layers other than full attention: {', '.join(other)}."
    if config.model_type not in PACKABLE_MODELS:
        return f"Packed sequences have not been checked for {config.model_type} models."
    return None
