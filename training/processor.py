"""Turns images and sounds into tokens, with the model's own processor.

Every image has the same placeholder token, so here each of its places gets a negative number of its own instead. Prefix
caches and packed rows then share an image as they share text, and never take one image for another.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from transformers import PROCESSOR_MAPPING, BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from environments import media
from recipes.definition import MAX_TOKENS
from recipes.modalities import NOUNS, modalities_of
from runs.protocol.media import Part
from training.merge import PROCESSOR_FILES

_numbers = count(1)
_by_number: WeakValueDictionary[int, "Medium"] = WeakValueDictionary()


class UnusableMedia(Exception):
    """It fails one attempt. The message is a sentence."""


@dataclass(eq=False)
class Medium:
    """An image or a sound, as one model takes it."""

    part: Part
    options: Mapping[Any, Any]
    # The template's text for it, and what the processor writes in that place.
    placeholder: str
    expansion: str
    # The token that its features replace, and how many of those there are.
    token_id: int
    length: int
    number: int = field(default_factory=_numbers.__next__)

    def __post_init__(self) -> None:
        _by_number[self.number] = self

    @property
    def key(self) -> str:
        return _key(self.part, self.options)

    def tokens(self) -> list[int]:
        first = _FirstToken(-self.number * MAX_TOKENS)
        first.medium = self
        return [first, *range(first - 1, first - self.length, -1)]

    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        """With its file, for a trainer's process on another machine."""
        return vars(self), media.read(self.part)

    def __setstate__(self, state: tuple[dict[str, Any], bytes]) -> None:
        vars(self).update(state[0])
        self.part = (media.image if self.part["type"] == "image" else media.audio)(state[1])
        self.__post_init__()


class _FirstToken(int):
    """A medium is known for as long as any row holds its tokens."""

    medium: Medium


def medium_of(token: int) -> tuple[Medium, int]:
    """For a negative token: its medium, and which of that one's tokens it is."""
    number, index = divmod(-token, MAX_TOKENS)
    return _by_number[number], index


def vocabulary_ids(tokens: Iterable[int]) -> list[int]:
    """As the processor gives them."""
    return [token if token >= 0 else medium_of(token)[0].token_id for token in tokens]


def _key(part: Part, options: Mapping[Any, Any]) -> str:
    return json.dumps([part["sha256"], options], sort_keys=True)


class _IgnoringVideo(ProcessorMixin):
    def __init__(self, *parts: Any, video_processor: None = None, **named: Any) -> None:
        super().__init__(*parts, **named)


def processor_class(config: PreTrainedConfig) -> Any:
    """The stock one, without the video processor, which needs torchvision and which nothing here uses."""
    stock = PROCESSOR_MAPPING[type(config)]
    parts = [name for name in stock.get_attributes() if name != "video_processor"]
    return type(stock.__name__, (stock, _IgnoringVideo), {"get_attributes": classmethod(lambda _: parts)})


class Processor:
    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        options = {"tokenizer": tokenizer, "video_processor": None, "trust_remote_code": False}
        self.stock = processor_class(config).from_pretrained(folder, **options)
        self._tokenizer, self._config = tokenizer, config
        self.placeholders = {kind: getattr(self.stock, f"{kind}_token") for kind in modalities_of(config.to_dict())}
        self._any_placeholder = re.compile(f"({'|'.join(map(re.escape, self.placeholders.values()))})")
        self._known: WeakValueDictionary[str, Medium] = WeakValueDictionary()

    def inputs(self, parts: Sequence[Part], options: Mapping[Any, Any], text: str = "") -> BatchFeature:
        """The stock model's inputs. With no `text`, they are for the images and sounds alone."""
        given: dict[str, Any] = {"text": [text or "".join(self.placeholders[part["type"]] for part in parts)]}
        try:
            if images := [media.open_image(part) for part in parts if part["type"] == "image"]:
                given |= {"images": images, **options}
            if sounds := [self._samples(part) for part in parts if part["type"] == "audio"]:
                given |= {"audio": sounds, "sampling_rate": self.stock.feature_extractor.sampling_rate}
            return self.stock(add_special_tokens=False, return_tensors="pt", **given)
        except ValueError as error:
            raise UnusableMedia(f"The model cannot take the {parts[0]['type']}. {str(error).rstrip('.')}.") from error

    def _samples(self, part: Part) -> Any:
        samples = media.open_audio(part, rate := self.stock.feature_extractor.sampling_rate)
        # A feature extractor drops the rest without a word. Gemma's has its limit only as an argument's default.
        if len(samples) > (most := getattr(self.stock.feature_extractor, "n_samples", 30 * rate)):
            raise ValueError(f"It lasts {len(samples) / rate:.1f} seconds, and the model hears {most / rate:g}")
        return samples

    def without_placeholders(self, text: str) -> str:
        """Datasets often mark an image's place in the text too, which would be taken for a second image."""
        while self._any_placeholder.search(text):
            text = self._any_placeholder.sub("", text)
        return text

    def encode(self, text: str, parts: Sequence[Part], options: Mapping[Any, Any]) -> list[int]:
        """`text` is what a chat template made of messages with these parts."""
        pieces, found = self._any_placeholder.split(text), [self._medium(part, options) for part in parts]
        if pieces[1::2] != [each.placeholder for each in found]:
            raise UnusableMedia(
                f"The model's chat template has no place for {NOUNS[parts[0]['type']]} in that message."
            )
        pieces[1::2] = [each.expansion for each in found]
        own, marks = (token for each in found for token in each.tokens()), {each.token_id for each in found}
        ids = self._tokenizer.encode("".join(pieces), add_special_tokens=False)
        return [next(own, token) if token in marks else token for token in ids]

    def _medium(self, part: Part, options: Mapping[Any, Any]) -> Medium:
        if known := self._known.get(key := _key(part, options)):
            return known
        ids, kind = self.inputs([part], options)["input_ids"][0].tolist(), part["type"]
        token_id, expansion = getattr(self._config, f"{kind}_token_id"), self._tokenizer.decode(ids)
        if token_id not in ids:
            raise UnusableMedia(f"The {kind} is too small for the model: it would get no token.")
        self._known[key] = made = Medium(
            part, options, self.placeholders[kind], expansion, token_id, ids.count(token_id)
        )
        return made

    def without_strays(self, tokens: Sequence[int]) -> list[int]:
        """A model may have sampled a placeholder in an earlier turn, which a server would take for a file's place."""
        stray, pad = (
            {getattr(self._config, f"{kind}_token_id") for kind in self.placeholders},
            self._tokenizer.pad_token_id,
        )
        return [pad if token in stray else token for token in tokens]

    def collapsed(self, tokens: Sequence[int]) -> tuple[list[int], list[Part]]:
        """With one placeholder for each medium, for a server that runs the processor itself."""
        ids, parts, tokenizer = list(tokens), list[Part](), self._tokenizer
        starts = [at for at, token in enumerate(ids) if token < 0 and not medium_of(token)[1]]
        for start in reversed(starts):
            medium, _ = medium_of(ids[start])
            alone = tokenizer.encode(medium.expansion, add_special_tokens=False)
            start -= alone.index(medium.token_id)
            # By way of text, since the line breaks at its ends may share a token with their neighbours.
            span = tokenizer.decode(vocabulary_ids(ids[start : start + len(alone)]))
            short = tokenizer.encode(span.replace(medium.expansion, medium.placeholder), add_special_tokens=False)
            ids[start : start + len(alone)] = short
            parts.insert(0, medium.part)
        return ids, parts


def load_processor(folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Processor | None:
    """None for a model that takes text only. Otherwise the tokenizer gets the processor's chat template."""
    if not (modalities_of(config.to_dict()) and any((folder / name).is_file() for name in PROCESSOR_FILES)):
        return None
    processor = Processor(folder, config, tokenizer)
    # Where the two differ, the tokenizer's is for text alone.
    tokenizer.chat_template = processor.stock.chat_template or tokenizer.chat_template
    return processor
