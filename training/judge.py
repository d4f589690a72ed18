"""A local judge's process: `python -m training.judge MODEL[@REVISION]`. `JudgeModels` is its client.

Decoding is greedy, and held to the reply's schema, so that even a small model's judgement can be read.
"""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer, GenerationConfig

from environments import media
from recipes.definition import Prompt
from runs.protocol.endpoints import ChatRequest
from training.chat import Chat
from training.download import MODEL_FILES
from training.policy import load_model
from training.processor import UnusableMedia, load_processor
from training.workspace import JobFailure

NO_THINKING = {"enable_thinking": False}
# With free whitespace, a small model may write nothing else.
SEPARATORS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LocalJudge:
    def __init__(self, name: str) -> None:
        hub_id, _, revision = name.partition("@")
        token = os.environ.get("HF_TOKEN") or False
        is_folder = not revision and Path(name).is_dir()
        folder = (
            name
            if is_folder
            else snapshot_download(hub_id, revision=revision or None, allow_patterns=MODEL_FILES, token=token)
        )
        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left", trust_remote_code=False)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._model = load_model(Path(folder), with_encoders=True, dtype=dtype).to(device)
        processor = load_processor(Path(folder), self._model.config, self._tokenizer)
        self._chat = Chat(self._tokenizer, Prompt(system="", max_new_tokens=1, template_options=NO_THINKING), processor)
        # Without the penalties and the sampling that the model suggests.
        ends = {"eos_token_id": self._tokenizer.eos_token_id, "pad_token_id": self._tokenizer.pad_token_id}
        self._model.generation_config = GenerationConfig(do_sample=False, **ends)
        config = self._model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or sys.maxsize
        self._vocabulary = from_tokenizer(self._tokenizer, n_vocab=config.vocab_size)

    def answer(self, requests: list[ChatRequest]) -> list[dict[str, Any] | str]:
        """A reply for each, or the sentence that says why there is none."""
        replies: dict[int, dict[str, Any] | str] = {}
        texts: dict[int, list[int]] = {}
        for index, request in enumerate(requests):
            messages = media.stored_messages(request.messages)
            try:
                ids = self._chat.prompt_ids(messages)
            except (JobFailure, UnusableMedia) as error:
                replies[index] = str(error)
                continue
            if len(ids) + request.max_tokens > self._context:
                too_long = f"tokens to read, and its own reply, do not fit its context of {self._context:,}."
                replies[index] = f"{len(ids):,} {too_long}"
            elif min(ids) < 0:
                inputs = self._chat.stock_inputs(messages).to(self._model.dtype)
                [replies[index]] = self._generate(inputs, [request])
            else:
                texts[index] = ids
        if texts:
            batch = self._tokenizer.pad({"input_ids": list(texts.values())}, return_tensors="pt")
            replies |= zip(texts, self._generate(batch, [requests[index] for index in texts]), strict=True)
        return [reply for _, reply in sorted(replies.items())]

    def _generate(self, batch: Any, requests: list[ChatRequest]) -> list[dict[str, Any]]:
        grammars = (LLMatcher.grammar_from_json_schema(each.reply_schema or {}, SEPARATORS) for each in requests)
        matchers = [LLMatcher(self._vocabulary, grammar, log_level=0) for grammar in grammars]
        batch = batch.to(self._model.device)
        start, end = batch["input_ids"].shape[1], self._tokenizer.eos_token_id

        def constrain(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            for matcher, token in zip(matchers, ids[:, -1].tolist(), strict=True):
                if ids.shape[1] > start and not matcher.is_stopped():
                    matcher.consume_token(token)
            rows = [torch.frombuffer(bytearray(each.compute_logit_bias()), dtype=torch.uint8) for each in matchers]
            return scores.masked_fill(torch.stack(rows)[:, : scores.shape[1]].to(scores.device) == 0, -torch.inf)

        most = min(max(each.max_tokens for each in requests), self._context - start)
        written = self._model.generate(**batch, max_new_tokens=most, logits_processor=[constrain])[:, start:].tolist()
        return [
            {"text": self._tokenizer.decode(ids, skip_special_tokens=True), "truncated": end not in ids}
            for ids in written
        ]


def main(name: str) -> None:
    # A job that is being stopped still needs its judgements. It ends this process itself.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Libraries print too.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if threads := os.environ.get("HELDOUT_THREADS"):
        torch.set_num_threads(int(threads))
    try:
        judge = LocalJudge(name)
    except Exception as error:  # The hub, the disk and the model's own files each raise their own kinds.
        print(json.dumps(_sentence(error)), file=answers)
        return
    print("null", file=answers)
    for line in sys.stdin:
        requests = list(map(ChatRequest.model_validate, json.loads(line)))
        try:
            replies = judge.answer(requests)
        except (RuntimeError, ValueError, TemplateError) as error:
            replies = [_sentence(error)] * len(requests)
        print(json.dumps(replies), file=answers)


def _sentence(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


if __name__ == "__main__":
    main(sys.argv[1])
