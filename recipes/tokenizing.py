"""Gives a Python grader the tokens of a reply that someone has typed. It loads no model, and no training library."""

import json
import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

TIMEOUT_SECONDS = 10
logger = logging.getLogger(__name__)


class ReplyTokenizer:
    def __init__(self, model: str | Path, revision: str | None = None, token: str | None = None) -> None:
        """`model` is a folder, or an id on the hub."""
        self._model, self._revision, self._token = model, revision, token

    def __call__(self, text: str) -> list[int] | None:
        """With the token that ends a turn, as a sampled reply has. None if the tokenizer cannot be loaded."""
        return self._encode(text) if self._encode else None

    @cached_property
    def _encode(self) -> Callable[[str], list[int]] | None:
        try:
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(str(self._file("tokenizer.json")))
            end = json.loads(self._file("tokenizer_config.json").read_bytes()).get("eos_token") or ""
        except Exception as error:  # Both libraries raise plain exceptions, and pass on those of HTTP.
            logger.warning("The tokenizer of %s could not be loaded: %s", self._model, error)
            return None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        ending = end["content"] if isinstance(end, dict) else end
        return lambda text: tokenizer.encode(text + ending, add_special_tokens=False).ids

    def _file(self, name: str) -> Path:
        if isinstance(self._model, Path):
            return self._model / name
        from huggingface_hub import hf_hub_download

        token = self._token or False
        return Path(
            hf_hub_download(self._model, name, revision=self._revision, token=token, etag_timeout=TIMEOUT_SECONDS)
        )
