"""Sampling through transformers' own models and caches, for any architecture that no other sampler takes.

Its `generate` has one seed and one limit for a whole batch, and its continuous batching takes no convolutions or
linear attention. So the loop around the forward pass is ours.
"""

import copy
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache, PreTrainedModel, cache_utils

from training.encoder import Encoder, model_inputs
from training.samplers.base import Request, Sampler, Weights, alike, cache_budget
from training.samplers.draw import draw

MAX_REQUESTS = {"cpu": 32, "cuda": 128}
# With any other kind of layer in its cache, a model samples one prompt at a time.
_JOINABLE = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
)


class CopyingSampler(Sampler):
    """It has a transformers model of its own, which shares the weights that are not trained."""

    def __init__(self, base: PreTrainedModel, context: int) -> None:
        super().__init__(context)
        self._device, self._dtype = base.device, base.dtype
        self._model = _copy_of(base, None, shared=list(base.parameters()))

    def _load(self, model: Weights, version: int) -> None:
        # The trainer's adapter may be frozen while it is scored, and trained again afterwards.
        frozen = [each for name, each in model.named_parameters() if "lora_" not in name and not each.requires_grad]
        # The old one goes first, so that both are never held.
        del self._model
        adapted = isinstance(model, PeftModel)
        self._model = _copy_of(model, None if adapted else self._dtype, frozen if adapted else [])


class GenerateSampler(CopyingSampler):
    """A prompt is computed alone and once, and its cache then joins the batch's, padded on the left."""

    name = "generate"

    def __init__(self, base: PreTrainedModel, context: int, encoder: Encoder | None = None) -> None:
        super().__init__(base, context)
        self.encoder = encoder
        # How far a request's positions are from its length. On a grid, an image has fewer positions than tokens.
        self._shifts: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._running: list[Request] = []
        # The tokens that each has in the cache.
        self._lengths: list[int] = []
        self._cache: Any = None
        self._budget, self._cache_name = 0, ""

    def _step(self) -> bool:
        self._admit_waiting()
        self._drop_finished()
        if self._running:
            draw(self._next_logits(), [[request] for request in self._running])
            self._drop_finished()
        return bool(self._running)

    def _admit_waiting(self) -> None:
        most = MAX_REQUESTS.get(self._device.type, 1)
        # Joining copies the cache, so several wait to do it together.
        if len(self._running) + min(len(self._waiting), most // 4) > most:
            return
        if not self._running:
            self._budget = cache_budget(self._device.type)
        caches = [self._cache] if self._running else []
        while (first := self._next_waiting()) and self._room_for(first, caches, most):
            inputs = model_inputs(self.encoder, torch.tensor([first.prompt], device=self._device))
            output = self._model(**inputs, use_cache=True, logits_to_keep=1)
            # Its name depends on the model and on transformers' version.
            self._cache_name, cache = next(each for each in output.items() if isinstance(each[1], Cache))
            group = [self._admit()]
            self._running += group
            while (other := self._next_waiting()) and len(alike([first, other])) == 1:
                if not self._room_for(other, [cache], most, alone=False):
                    break
                group.append(self._admit())
                self._running.append(other)
            if "position_ids" in inputs:
                self._shifts |= dict.fromkeys(group, int(inputs["position_ids"].max()) + 1 - len(first.prompt))
            draw(output.logits[:, -1].float(), [group])
            # A prompt-tuning adapter adds tokens of its own.
            self._lengths += [max(_tokens_in(cache), len(first.prompt))] * len(group)
            cache.reorder_cache(torch.zeros(len(group), dtype=torch.long, device=self._device))
            caches.append(cache)
        if len(caches) > 1:
            _join(caches, max(self._lengths))
        self._cache = caches[0] if caches else None

    def _room_for(self, request: Request, caches: list[Cache], most: int, alone: bool = True) -> bool:
        """`alone` is whether it would bring a cache of its own, and not share the last prompt's."""
        if not caches:
            return True
        if alone and not (_tokens_in(caches[0]) and all(type(layer) in _JOINABLE for layer in caches[0].layers)):
            return False
        rows = [*self._running, request]
        tokens = max(len(each.prompt) + len(each.token_ids) for each in rows) + max(each.tokens_left for each in rows)
        size = sum(
            tokens * holder[name][0, :, :1].nbytes if by_token else holder[name][0].nbytes
            for layer in caches[0].layers
            for holder, name, by_token in _tensors_of(layer)
        )
        return len(rows) <= most and len(rows) * size <= self._budget

    def _next_logits(self) -> Tensor:
        inputs = {"input_ids": torch.tensor([each.token_ids[-1:] for each in self._running], device=self._device)}
        if min(self._lengths) < (longest := max(self._lengths)):
            positions = torch.tensor(self._lengths, device=self._device)[:, None]
            seen = torch.arange(longest, -1, -1, device=self._device) <= positions
            inputs |= {"position_ids": positions, "attention_mask": seen.long()}
        if any(shifts := [self._shifts.get(each, 0) for each in self._running]):
            inputs["position_ids"] = torch.tensor([self._lengths, shifts], device=self._device).sum(0)[:, None]
        self._lengths = [length + 1 for length in self._lengths]
        model = self._model.get_base_model() if isinstance(self._model, PeftModel) else self._model
        return model(**inputs, **{self._cache_name: self._cache}, use_cache=True).logits[:, -1].float()

    def _drop_finished(self) -> None:
        kept = [index for index, request in enumerate(self._running) if not request.future.done()]
        if len(kept) == len(self._running):
            return
        longest = max(self._lengths)
        self._running, self._lengths = [self._running[row] for row in kept], [self._lengths[row] for row in kept]
        if not kept:
            self._cache = None
            return
        self._cache.reorder_cache(torch.tensor(kept, device=self._device))
        if max(self._lengths) < longest:
            _join([self._cache], max(self._lengths))


def _tensors_of(layer: Any) -> Iterator[tuple[dict[Any, Tensor], Any, bool]]:
    """Where a cache's layer keeps each tensor, and whether that has an entry for each token."""
    for name in ("keys", "values"):
        if getattr(layer, name, None) is not None:
            yield vars(layer), name, True
    for states in (getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {})):
        yield from ((states, index, False) for index, state in states.items() if state is not None)


def _tokens_in(cache: Cache) -> int:
    attending = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    return attending[0].get_seq_length() if attending else 0


def _join(caches: list[Cache], length: int) -> None:
    """Gives the first cache the rows of all, each padded or cut on the left to that length."""
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        width = length
        if window := getattr(layers[0], "sliding_window", None):
            width, layers[0].cumulative_length = min(length, window - 1), length
        if hasattr(layers[0], "cumulative_length_linear"):
            layers[0].cumulative_length_linear.fill_(length)
        for places in zip(*map(_tensors_of, layers), strict=True):
            holder, name, by_token = places[0]
            parts = [own[name] for own, _, _ in places]
            if by_token:
                parts = [functional.pad(part, (0, 0, width - part.size(2), 0)) for part in parts]
            holder[name] = torch.cat(parts)


def _copy_of(model: Weights, dtype: torch.dtype | None, shared: Sequence[Tensor]) -> Weights:
    """With modules of its own, since the trainer changes their modes while this one samples."""
    known: dict[int, Any] = {id(each): each for each in chain(shared, model.buffers())}
    for each in model.parameters():
        if id(each) not in known:
            known[id(each)] = nn.Parameter(each.detach().to(dtype or each.dtype, copy=True), requires_grad=False)
    own = copy.deepcopy(model, known)
    for module in own.modules():
        # Trainers replace this method on the instance.
        vars(module).pop("forward", None)
    return own.eval()
