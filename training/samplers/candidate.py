"""Loads a checkpoint that was trained elsewhere into the kind of sampler that scored its base."""

import json
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoConfig, AutoTokenizer

from recipes.compile import ADAPTER_FILE, NotACheckpoint, is_loaded, kind_of
from recipes.definition import Model, Recipe
from runs.evidence.wording import some_of
from runs.protocol.manifest import CandidateRecord
from training.policy import Policy, load_like
from training.samplers.base import Completion, Decoding, Sampler, Weights
from training.samplers.choice import open_sampler
from training.samplers.continuous import is_batchable
from training.samplers.generate import GenerateSampler
from training.samplers.model import is_written_out
from training.workspace import JobFailure, sha256_of

logger = logging.getLogger(__name__)

# Any other setting that is not at its default may change what a LoRA layer computes.
_HARMLESS = {
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "target_modules", "task_type", "inference_mode"),
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping"),
}


class CandidateSampler(Sampler):
    """Samples from the base until `switch`. If the fast samplers cannot take the candidate, neither side uses them."""

    def __init__(self, policy: Policy, recipe: Recipe, outputs: Path, candidate: Model, folder: Path) -> None:
        self._policy, self._recipe, self._outputs, self._folder = policy, recipe, outputs, folder
        self._id = candidate.id
        with self._reading():
            self.record = record_of(candidate, folder)
            same_tokens = self._has_the_bases_tokenizer()
            self._config = self._adapter_config() if self.record.kind == "adapter" else None
            self._fast = self._is_plain_lora(self._config) if self._config else same_tokens and self._is_alike()
        self._current = self._open(policy)
        self.name = self._current.name
        super().__init__(self._current.context)

    def switch(self) -> None:
        with self._reading():
            if self._config:
                self._current.load_weights(self._adapted(self._config), 1)
                if isinstance(self._current, GenerateSampler):
                    # The adapter may have changed the encoders too.
                    self._current.encoder = self._policy.with_model(self._folder, self._policy.model).encoder
                return
            self._current.close()
            # Only its configuration is still needed, and two models may not fit.
            self._policy.model.to("meta")
            del self._current
            self._current = self._open(self._whole())

    def submit(self, prompt_ids: Sequence[int], decoding: Decoding, seed: int) -> Future[Completion]:
        return self._current.submit(prompt_ids, decoding, seed)

    def together(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._current.together()

    def load_weights(self, model: Weights, version: int) -> None:
        self._current.load_weights(model, version)

    def close(self) -> None:
        if hasattr(self, "_current"):
            self._current.close()

    def _open(self, policy: Policy) -> Sampler:
        if not self._fast:
            return GenerateSampler(policy.model, policy.context, policy.encoder)
        lora = {"method": "lora", "lora_rank": self._config.r if self._config else 1}
        trainer = self._recipe.trainer.model_copy(update=lora)
        return open_sampler(policy, self._recipe.model_copy(update={"trainer": trainer}), self._outputs)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except NotACheckpoint as error:
            raise JobFailure(f"The candidate, {self._id}, {error}.") from None
        except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
            if "out of memory" in str(error):
                raise
            logger.exception("The candidate could not be loaded.")
            cause = " ".join(str(error).split())[:300].rstrip(".")
            if "trust_remote_code" in str(error):
                cause = "It needs code of its own, which Heldout never runs"
            raise JobFailure(
                f"The candidate, {self._id}, could not be loaded on {self._recipe.model.id}. {cause}."
            ) from error

    def _has_the_bases_tokenizer(self) -> bool:
        """False if it brings none. Both sides get the base's prompts, token for token."""
        if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & self.record.files.keys():
            return False
        own, bases = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False), self._policy.tokenizer
        if own.get_vocab() != bases.get_vocab():
            raise NotACheckpoint("has another vocabulary than its base, so the two cannot be given the same prompts")
        if own.chat_template not in (None, bases.chat_template):
            logger.warning("The candidate brings a chat template of its own. Both sides are scored with the base's.")
        return True

    def _is_alike(self) -> bool:
        own = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        return all(takes(own) == takes(self._policy.model.config) for takes in (is_written_out, is_batchable))

    def _adapter_config(self) -> PeftConfig:
        config = PeftConfig.from_pretrained(str(self._folder))
        if getattr(config, "megatron_config", None) or config.peft_type == "XLORA":
            raise NotACheckpoint("has a configuration that loads code or weights from elsewhere")
        if config.base_model_name_or_path not in (None, self._recipe.model.id):
            logger.warning("The adapter names %s as its base.", config.base_model_name_or_path)
        config.inference_mode, config.task_type = True, config.task_type or "CAUSAL_LM"
        return config

    def _is_plain_lora(self, config: PeftConfig) -> bool:
        usual, model = LoraConfig().to_dict(), self._policy.model
        if any(value != usual.get(name) for name, value in config.to_dict().items() if name not in _HARMLESS):
            return False
        head = model.get_output_embeddings()
        own = {layer for layer in model.get_decoder().modules() if isinstance(layer, nn.Linear) and layer is not head}
        linears = [name for name, layer in model.named_modules() if layer in own]
        with safe_open(self._folder / ADAPTER_FILE, "pt") as weights:
            return set(weights.keys()) == {
                f"base_model.model.{name}.lora_{half}.weight" for name in linears for half in "AB"
            }

    def _adapted(self, config: PeftConfig) -> PeftModel:
        """Not merged: in bfloat16 that would round a small update away."""
        model = get_peft_model(self._policy.model, config)
        loaded = model.load_adapter(str(self._folder), "default", torch_device=self._policy.hardware.device)
        _require_a_fit([*loaded.missing_keys, *loaded.unexpected_keys])
        return model.eval()

    def _whole(self) -> Policy:
        hardware = self._policy.hardware
        model, loaded = load_like(self._policy.model, self._folder, output_loading_info=True)
        _require_a_fit(list(loaded["missing_keys"]))
        if model.get_input_embeddings().num_embeddings < len(self._policy.tokenizer):
            raise NotACheckpoint("has a smaller vocabulary than its base")
        whole = self._policy.with_model(self._folder, model.to(hardware.device))
        if self._recipe.media and not whole.encoder:
            raise NotACheckpoint("takes text only, and these tasks have images or audio")
        return whole


def record_of(candidate: Model, folder: Path) -> CandidateRecord:
    names = [path.name for path in folder.iterdir() if path.is_file()]
    kind, files = kind_of(names), {name: sha256_of(folder / name) for name in sorted(filter(is_loaded, names))}
    if candidate.files and files != candidate.files:
        raise NotACheckpoint("is not the checkpoint that was launched: its files have changed")
    for index in folder.glob("*.safetensors.index.json"):
        if absent := set(dict(json.loads(index.read_bytes())["weight_map"]).values()) - files.keys():
            raise NotACheckpoint(f"lacks {some_of(absent)}")
    return CandidateRecord(id=candidate.id, revision=candidate.revision, kind=kind, files=files)


def _require_a_fit(unmatched: list[str]) -> None:
    """The libraries only warn, and go on with random weights or with none."""
    if unmatched:
        raise NotACheckpoint(f"does not fit the model: nothing matches {some_of(unmatched)}")
