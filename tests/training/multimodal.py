"""The families that take images or audio, each tiny and random, with its real processor and chat template."""

from importlib import resources

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForMultimodalLM, PreTrainedTokenizerFast

from environments import media
from tests.training.families import DELTA_NET, SLIDING
from tests.training.tiny import CPU, HEADS, SHAPE
from training.policy import load_policy
from training.processor import processor_class

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP = TOWER | {"image_size": 32, "patch_size": 8, "initializer_range": 0.15}
QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"patch_size": 4, "initializer_range": 0.15}
QWEN_TOKENS = "<|im_end|> <|im_start|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
QWEN_IDS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
QWEN_PIXELS = ("Qwen2VLImageProcessorPil", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}})
GRID = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}


def _qwen(model_type, template, tower, **text):
    return {
        "model_type": model_type,
        "template": template,
        "special": QWEN_TOKENS,
        "ids": QWEN_IDS,
        "text": {"rope_parameters": GRID, **text},
        "config": {"vision_config": QWEN_TOWER | tower},
        "parts": {"image_processor": QWEN_PIXELS},
    }


# The first special token ends a turn.
MEDIA_FAMILIES = {
    "smolvlm": {
        "model_type": "idefics3",
        "template": "smolvlm",
        "special": "<end_of_utterance> <|im_start|> <fake_token_around_image> <image> <global-img>",
        "ids": {"image_token_id": "<image>"},
        "text": {"model_type": "llama"},
        "config": {"vision_config": SIGLIP, "scale_factor": 2},
        "parts": {
            "image_processor": (
                "Idefics3ImageProcessorPil",
                {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}},
            )
        },
        "processor": {"image_seq_len": 4},
    },
    "qwen2.5-vl": _qwen("qwen2_5_vl", "qwen2_5_vl", {"fullatt_block_indexes": [1], "window_size": 16}),
    "qwen3-vl": _qwen("qwen3_vl", "qwen3_vl", {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}),
    "qwen3.5": _qwen("qwen3_5", "qwen3_5_nothink", {"num_position_embeddings": 16}, **DELTA_NET),
    "gemma3": {
        "model_type": "gemma3",
        "template": "gemma3",
        "special": "<end_of_turn> <start_of_turn>",
        "named": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        "ids": {"image_token_index": "<image_soft_token>"},
        "text": SLIDING | {"sliding_window": 24},
        "config": {"vision_config": SIGLIP, "mm_tokens_per_image": 4},
        "parts": {"image_processor": ("Gemma3ImageProcessorPil", {"size": {"height": 32, "width": 32}})},
        "processor": {"image_seq_length": 4},
    },
    "gemma4": {
        "model_type": "gemma4",
        "template": "gemma4",
        "special": "<turn|> <|turn> <|video|> <|channel> <channel|>",
        "named": {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
        "ids": {"image_token_id": "<|image|>", "audio_token_id": "<|audio|>", "video_token_id": "<|video|>"},
        "text": SLIDING
        | {"sliding_window": 96, "global_head_dim": 8, "use_bidirectional_attention": "vision"}
        | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 300},
        "config": {
            "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2},
            "audio_config": TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [128, 4]},
        },
        "parts": {
            "image_processor": ("Gemma4ImageProcessorPil", {"patch_size": 2, "max_soft_tokens": 70}),
            "feature_extractor": ("Gemma4AudioFeatureExtractor", {}),
        },
    },
    "qwen2-audio": {
        "model_type": "qwen2_audio",
        "special": "<|im_end|> <|im_start|> <|audio_bos|> <|audio_eos|> <|AUDIO|>",
        "ids": {"audio_token_index": "<|AUDIO|>"},
        "text": {"model_type": "qwen2"},
        "config": {
            "audio_config": {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
            | {"num_mel_bins": 8, "max_source_positions": 100, "initializer_range": 0.15}
        },
        "parts": {"feature_extractor": ("WhisperFeatureExtractor", {"feature_size": 8, "chunk_length": 2})},
    },
}


def _tokenizer(family):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    eos, *others = family["special"].split()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, pad_token="<pad>", bos_token="<bos>", **family.get("named", {})
    )
    tokenizer.add_tokens(others, special_tokens=True)
    return tokenizer


def save_media_model(name, folder):
    """As the hub has it. The audio model hears two seconds."""
    torch.manual_seed(0)
    family = MEDIA_FAMILIES[name]
    tokenizer = _tokenizer(family)
    tokens = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
    text = SHAPE | HEADS | tokens | {"vocab_size": len(tokenizer), "head_dim": 8} | family["text"]
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family["ids"].items()}
    config = AutoConfig.for_model(family["model_type"], text_config=text, **ids, **family["config"])
    model = AutoModelForMultimodalLM.from_config(config)
    # Norms start at one, and biases and Gemma's projector at zero, which would hide code that forgets them.
    for parameter in model.parameters():
        if parameter.dim() == 1 or not parameter.any():
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    kind = processor_class(config)
    parts = {part: getattr(transformers, made)(**options) for part, (made, options) in family["parts"].items()}
    parts |= {"video_processor": None} if name == "gemma4" else {}
    templates = resources.files("trl") / "chat_templates"
    template = (templates / f"{family['template']}.jinja").read_text("utf-8") if "template" in family else None
    kind(tokenizer=tokenizer, chat_template=template, **parts, **family.get("processor", {})).save_pretrained(folder)
    return folder


def media_policy(name, folder, method="lora"):
    return load_policy(save_media_model(name, folder), CPU, method, with_encoders=True)


def picture(seed, width=40, height=24):
    return media.image(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def tone(hertz, seconds=0.3):
    return media.audio(0.5 * np.sin(2 * np.pi * hertz * np.arange(int(16000 * seconds)) / 16000), rate=16000)
