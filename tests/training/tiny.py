"""Real architectures with random weights, small enough to compare with stock code many times."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from recipes.definition import find_recipe
from training.hardware import Hardware
from training.policy import Policy

CPU = Hardware("cpu", torch.float32, 1, "a test's CPU")
PAD, END, OTHER_END = 0, 1, 2
SYMBOLS = ["<pad>", "<end>", "<other-end>", "<unknown>", *"0123456789+-= ?:"]
TEMPLATE = "{% for m in messages %}{{ m.content[-12:] if m.role == 'user' else m.content }}<end>{% endfor %}:"
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.15}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
EXTRAS = {"qwen3": {"head_dim": 16}, "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}}


def tiny_tokenizer():
    backend = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate(SYMBOLS)}, "<unknown>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unknown>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, extra_special_tokens=["<other-end>"], **special
    )


def tiny_policy(kind="llama", folder=None):
    torch.manual_seed(0)
    tokens = {"vocab_size": len(SYMBOLS), "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": None}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **SHAPE, **HEADS, **tokens, **EXTRAS.get(kind, {}))
    )
    # Norms start at one and biases at zero, which would hide code that forgets them.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = [END, OTHER_END]
    return Policy(folder, model.eval(), tiny_tokenizer(), CPU)


def tiny_recipe(max_new_tokens=6, **trainer):
    recipe = find_recipe("arithmetic-135m")
    trainer = {"lr_scheduler_type": "constant", "skip_steps_without_contrast": False} | trainer
    return recipe.model_copy(
        update={
            "prompt": recipe.prompt.model_copy(update={"system": "?", "max_new_tokens": max_new_tokens}),
            "trainer": recipe.trainer.model_copy(update={"lora_rank": 4, "samples_per_prompt": 4} | trainer),
        }
    )


def randomise_adapter(model, seed=1, size=0.05):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = size * torch.randn(parameter.shape, generator=generator)
    return model
