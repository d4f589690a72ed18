"""The model families that people train, each tiny and random, with its real chat template over a byte tokenizer."""

from dataclasses import dataclass, field
from importlib import resources

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.training.tiny import CPU, HEADS, SHAPE
from training.policy import Policy


@dataclass(frozen=True)
class Family:
    model_type: str
    template: str
    # Special tokens. The first is the tokenizer's eos_token, as on the hub, and the model declares the first `stops`.
    special: str
    stops: int = 1
    bos: str | None = None
    # Tokens of their own that decoding keeps.
    plain: str = ""
    config: dict = field(default_factory=dict)


QWEN = {
    "special": "<|im_end|> <|endoftext|> <|im_start|>",
    "stops": 2,
    "plain": "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.05}
# Shorter than the tests' rows, so that the window matters.
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
FAMILIES = {
    "qwen3": Family("qwen3", "qwen3", **QWEN),
    "qwen3.5": Family("qwen3_5_text", "qwen3_5_think", **QWEN, config=DELTA_NET),
    "qwen3-moe": Family("qwen3_moe", "qwen3", **QWEN, config=EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}),
    "llama3": Family(
        "llama",
        "llama3_2",
        "<|eot_id|> <|end_of_text|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
        stops=3,
        bos="<|begin_of_text|>",
    ),
    "gemma2": Family(
        "gemma2",
        "gemma",
        "<eos> <end_of_turn> <start_of_turn>",
        bos="<bos>",
        config=SLIDING | {"final_logit_softcapping": 3.0},
    ),
    "gemma3": Family("gemma3_text", "gemma3", "<eos> <end_of_turn> <start_of_turn>", 2, "<bos>", config=SLIDING),
    "lfm2": Family(
        "lfm2",
        "lfm2",
        "<|im_end|> <|im_start|>",
        bos="<|startoftext|>",
        plain="<|tool_list_start|> <|tool_list_end|> <|tool_call_start|> <|tool_call_end|>",
        config={"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    ),
    "gpt-oss": Family(
        "gpt_oss",
        "gptoss",
        "<|return|> <|endoftext|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        stops=3,
        bos="<|startoftext|>",
        config=SLIDING | EXPERTS | {"num_local_experts": 4},
    ),
}


def family_tokenizer(name):
    family, alphabet = FAMILIES[name], sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([AddedToken(token, normalized=False) for token in family.plain.split()])
    eos, *others = family.special.split()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=(resources.files("trl") / "chat_templates" / f"{family.template}.jinja").read_text("utf-8"),
        extra_special_tokens=others,
        **{"eos_token": eos, "pad_token": "<pad>"} | ({"bos_token": family.bos} if family.bos else {}),
    )


def family_policy(name, folder=None, **config):
    """It is saved in `folder`, if there is one."""
    torch.manual_seed(0)
    family, tokenizer = FAMILIES[name], family_tokenizer(name)
    stops = tokenizer.convert_tokens_to_ids(family.special.split()[: family.stops])
    tokens = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
    options = SHAPE | HEADS | tokens | {"vocab_size": len(tokenizer), "head_dim": 16} | family.config | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family.model_type, **options))
    # Norms start at one and biases at zero, which would hide code that forgets them.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = stops
    if folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return Policy(folder, model.eval(), tokenizer, CPU)
