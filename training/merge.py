"""Merges an adapter into its base model. Its text is a run's command, so it imports nothing of Heldout's."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Mxfp4Config

# Those of the digest in a run's provenance.
MODEL_SUFFIXES = (".json", ".safetensors", ".txt", ".model", ".jinja")
# transformers would fetch and run any kernel on the hub that config.json names.
NO_KERNELS = {"attn_implementation": None, "experts_implementation": None}
# The 4-bit weights of the QLoRA paper.
QLORA = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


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
    model = AutoModelForCausalLM.from_pretrained(base, **loading)
    if is_qlora:
        # The adapter was trained and scored on the rounded weights. Rounding the sum again would lose most of it.
        model = model.dequantize()
    model = PeftModel.from_pretrained(model, str(inputs / "adapter" / config["adapter"]), torch_device="cpu")
    # Outputs are stored as they appear, and half a model is of no use.
    draft = Path("draft")
    model.merge_and_unload(safe_merge=True).save_pretrained(draft)
    AutoTokenizer.from_pretrained(base, **options).save_pretrained(draft)
    shutil.copyfile(inputs / "card" / "README.md", draft / "README.md")
    draft.rename(target)
    print(f"Merged the adapter into {config['base']}.")


if __name__ == "__main__":
    specification = json.loads(Path(os.environ["HELDOUT_SPEC"]).read_bytes())
    merge(Path(os.environ["HELDOUT_INPUTS"]), specification["config"], Path("merged"))
