"""Merges an adapter into its base model. Its text is a run's command, so it imports nothing of Heldout's."""

import hashlib
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    Mxfp4Config,
    PreTrainedConfig,
)
from transformers.utils import cached_file

# Those of the digest in a run's provenance.
MODEL_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".jinja")
# transformers would fetch and run any kernel on the hub that config.json names.
NO_KERNELS = {"attn_implementation": None, "experts_implementation": None}
# The 4-bit weights of the QLoRA paper.
QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
# A model that takes images or audio has one of the first two.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
TEMPLATE_FILES = ("chat_template.json", "chat_template.jinja")


def model_class(config: PreTrainedConfig, with_encoders: bool) -> Any:
    """Some families, such as Qwen3.5, can be loaded without their encoders. Their layers then have other names."""
    is_whole = with_encoders or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    is_multimodal = is_whole and type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
    return AutoModelForMultimodalLM if is_multimodal else AutoModelForCausalLM


def is_for_encoders(folder: Path) -> bool:
    """Whether these trained weights come from a model that was loaded with its encoders."""
    # Whole weights have their own configuration, and loading gives the better message about a damaged adapter.
    with suppress(OSError, SafetensorError), safe_open(folder / "adapter_model.safetensors", "pt") as weights:
        return not any(".model.model.layers." in name for name in weights.keys())  # noqa: SIM118 - it is no dict.
    return True


def copy_processor(base: Path | str, target: Path, revision: str | None = None) -> None:
    def find(name: str) -> str | None:
        return cached_file(base, name, revision=revision, _raise_exceptions_for_missing_entries=False)

    if any(map(find, PROCESSOR_FILES)):
        for name in (*PROCESSOR_FILES, *TEMPLATE_FILES):
            if found := find(name):
                shutil.copyfile(found, target / name)


def folder_digest(folder: Path) -> str:
    hashes = {}
    for path in (path for path in folder.iterdir() if path.name.endswith(MODEL_SUFFIXES) and path.is_file()):
        with path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    text = json.dumps(hashes, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return hashlib.sha256(text.encode()).hexdigest()


def unpacking(base: Path | str, revision: str | None = None) -> dict[str, Mxfp4Config]:
    """For gpt-oss. With Triton, its MXFP4 experts would stay packed, run hub kernels and have no backward pass."""
    config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
    is_packed = (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4"
    return {"quantization_config": Mxfp4Config(dequantize=True)} if is_packed else {}


def merge(inputs: Path, config: dict[str, str], target: Path) -> None:
    revision = config.get("revision")
    base = config["base"] if revision else inputs / "model"
    if "digest" in config and folder_digest(inputs / "model") != config["digest"]:
        sentence = f"The files of {config['base']} have changed since the adapter was trained on them."
        Path(os.environ["HELDOUT_FAILURE"]).write_text(sentence, encoding="utf-8")
        sys.exit(sentence)
    options = {"revision": revision, "trust_remote_code": False}
    loading = {"dtype": "auto", "use_safetensors": True, **NO_KERNELS, **options, **unpacking(base, revision)}
    if is_qlora := config.get("method") == "qlora":
        loading |= {"quantization_config": BitsAndBytesConfig(**QLORA), "device_map": "cpu"}
    adapter = inputs / "adapter" / config["adapter"]
    kind = model_class(AutoConfig.from_pretrained(base, **options), is_for_encoders(adapter))
    model = kind.from_pretrained(base, **loading)
    if is_qlora:
        # The adapter was trained and scored on the rounded weights. Rounding the sum again would lose most of it.
        model = model.dequantize()
    model = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
    # Outputs are stored as they appear, and half a model is of no use.
    draft = Path("draft")
    model.merge_and_unload(safe_merge=True).save_pretrained(draft)
    AutoTokenizer.from_pretrained(base, **options).save_pretrained(draft)
    copy_processor(base, draft, revision)
    shutil.copyfile(inputs / "card" / "README.md", draft / "README.md")
    draft.rename(target)
    print(f"Merged the adapter into {config['base']}.")


if __name__ == "__main__":
    specification = json.loads(Path(os.environ["HELDOUT_SPEC"]).read_bytes())
    merge(Path(os.environ["HELDOUT_INPUTS"]), specification["config"], Path("merged"))
