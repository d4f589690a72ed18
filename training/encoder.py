"""Runs a model's image and audio encoders, which are never trained, and puts their features into its forward passes.

An image is encoded once, for all the attempts of its group and for the update. Families pass features to their language
model in many ways, so they are taken where the stock model hands them over, and later handed over at the same place.
"""

import copy
import inspect
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from transformers import PreTrainedModel

from training.processor import Medium, Processor, medium_of

# In the host's memory. It holds the held-out tasks' features from the baseline to the evaluation, if they fit.
CACHE_BYTES = 2 * 2**30
# Gemma lets an image's tokens attend to each other, and finds them by one of these.
_TYPE_IDS = ("token_type_ids", "mm_token_type_ids")
_ROOT = -1


@dataclass(frozen=True)
class Features:
    # [token, depth, width]. The first depth is the embedding. Qwen3-VL adds the others after its first layers.
    states: Tensor
    # [token, 3], counted from its first token, where positions have a time, a height and a width.
    positions: Tensor | None
    type_ids: dict[str, int]


class _HandedOver(Exception):
    """Ends a forward pass as it reaches the language model."""


def _stop(decoder: nn.Module, arguments: object, given: dict[str, Any]) -> None:
    raise _HandedOver(given)


def _insert(decoder: PreTrainedModel, arguments: tuple[Any, ...], given: dict[str, Any]) -> Any:
    if "media_states" not in given:
        return None
    places, states = given.pop("media_places"), given.pop("media_states")
    if (embeddings := given.get("inputs_embeds")) is None:
        embeddings = decoder.get_input_embeddings()(given.pop("input_ids"))
    given["inputs_embeds"] = embeddings.index_put((places,), states[:, 0].to(embeddings.dtype))
    if states.size(1) > 1:
        given |= {"visual_pos_masks": places, "deepstack_visual_embeds": list(states[:, 1:].unbind(1))}
    return arguments, given


class Encoder:
    """Any thread may use it. Make it before the model is copied, wrapped or sharded."""

    def __init__(self, model: PreTrainedModel, processor: Processor, device: str | torch.device) -> None:
        self.processor, self._device = processor, device
        # Its own modules, whose mode no trainer changes, on the same weights and without the language model's layers.
        shared: dict[int, Any] = {id(model.get_decoder().layers): nn.ModuleList()}
        for each in model.parameters():
            shared[id(each)] = each if hasattr(each, "quant_state") else nn.Parameter(each.data, requires_grad=False)
        self._model = copy.deepcopy(model.base_model, shared).eval()
        self._model.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
        model.get_decoder().register_forward_pre_hook(_insert, with_kwargs=True)
        self._cache = LRUCache[str, Features](CACHE_BYTES, lambda features: min(features.states.nbytes, CACHE_BYTES))
        self._lock = threading.Lock()

    def inputs(self, ids: Tensor, parents: Sequence[int] | None = None) -> dict[str, Any]:
        """A forward pass's arguments. `ids` is padded on the right, or with `parents` is one row of a tree's nodes."""
        if not (places := ids < 0).any():
            return {"input_ids": ids}
        tokens = [medium_of(token) for token in ids[places].tolist()]
        features = {medium: self.features(medium) for medium in dict.fromkeys(medium for medium, _ in tokens)}

        def placed(values: list[int], around: Tensor) -> Tensor:
            return around.masked_scatter(places, ids.new_tensor(values))

        first = features[tokens[0][0]]
        inputs = {
            "input_ids": placed([medium.token_id for medium, _ in tokens], ids),
            "media_places": places,
            "media_states": self.states(ids[places].tolist()).to(ids.device),
        }
        for name in first.type_ids if parents is None else ():
            inputs[name] = placed([features[medium].type_ids[name] for medium, _ in tokens], torch.zeros_like(ids))
        if first.positions is not None:
            chain = parents or range(_ROOT, ids.size(1) - 1)
            rows = [_positions(row, chain, features) for row in ids.tolist()]
            inputs["position_ids"] = torch.stack(rows, dim=1).to(ids.device)
        return inputs

    def states(self, tokens: Sequence[int]) -> Tensor:
        """[token, depth, width], for negative tokens."""
        found = list(map(medium_of, tokens))
        states = {medium: self.features(medium).states for medium in dict.fromkeys(medium for medium, _ in found)}
        return torch.stack([states[medium][index] for medium, index in found])

    def features(self, medium: Medium) -> Features:
        # Whichever of the sampler and the trainer asks first, the arithmetic is the same.
        with self._lock, torch.autocast(torch.device(self._device).type, enabled=False):
            if medium.key not in self._cache:
                self._cache[medium.key] = self._encode(medium)
            return self._cache[medium.key]

    @torch.no_grad()
    def _encode(self, medium: Medium) -> Features:
        model = self._model.to(self._device)
        inputs = self.processor.inputs([medium.part], medium.options).to(device=self._device, dtype=model.dtype)
        places = inputs["input_ids"][0] == medium.token_id
        try:
            model(**inputs, use_cache=False)
        except _HandedOver as reached:
            [given] = reached.args
        states = torch.stack([given["inputs_embeds"][0, places], *(given.get("deepstack_visual_embeds") or ())], dim=1)
        positions = given.get("position_ids")
        grid = positions[-3:, 0, places].T.cpu() if positions is not None and positions.dim() == 3 else None
        taken = inspect.signature(model.forward).parameters.keys() & inputs.keys() & set(_TYPE_IDS)
        type_ids = {name: int(inputs[name][0, places][0]) for name in taken}
        return Features(states.cpu(), None if grid is None else grid - grid.min(), type_ids)


def _positions(tokens: list[int], parents: Sequence[int], features: dict[Medium, Features]) -> Tensor:
    """[3, token]. An image's tokens lie on a grid, and the text goes on after the grid's longest side."""
    grids = {medium: each.positions.tolist() for medium, each in features.items() if each.positions is not None}
    positions, following = [], list[int]()
    for token, parent in zip(tokens, parents, strict=True):
        start, offsets, advance = 0 if parent == _ROOT else following[parent], (0, 0, 0), 1
        if token < 0:
            medium, index = medium_of(token)
            offsets = grids[medium][index]
            advance = max(offsets) + 1 if index == medium.length - 1 else 0
        positions.append([start + offset for offset in offsets])
        following.append(start + advance)
    return torch.tensor(positions).T


def model_inputs(encoder: Encoder | None, ids: Tensor, parents: Sequence[int] | None = None) -> dict[str, Any]:
    return encoder.inputs(ids, parents) if encoder else {"input_ids": ids}


def freeze_encoders(model: PreTrainedModel) -> None:
    trained = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for parameter in set(model.parameters()) - trained:
        parameter.requires_grad = False
