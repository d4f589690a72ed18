"""Merges an adapter into its base model. Its text is a run's command, so it imports nothing of Heldout's."""

import json
import os
import shutil
from pathlib import Path

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


def merge(inputs: Path, config: dict[str, str], target: Path) -> None:
    revision = config.get("revision")
    base = config["base"] if revision else inputs / "model"
    options = {"revision": revision, "trust_remote_code": False}
    model = AutoModelForCausalLM.from_pretrained(base, dtype="auto", use_safetensors=True, **options)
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
