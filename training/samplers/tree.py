"""The CPU sampler. Prompts share a tree of cached prefixes, and replies that are equal so far share a row."""

import ctypes
import math
from collections import defaultdict

from peft import PeftModel
from transformers import PreTrainedModel

from training.encoder import Encoder
from training.samplers.base import Request, Sampler, Weights, alike, cache_budget
from training.samplers.cache import SHARED_TOKENS, Batch, PrefixCache
from training.samplers.draw import draw
from training.samplers.model import SamplingModel

# A larger batch is hardly faster for each token.
MAX_REQUESTS = 64
# When the prefix cache is larger, it starts afresh.
PREFIX_BYTES = 2 * 2**30
OMP_PAUSE_SOFT = 1


class TreeSampler(Sampler):
    name = "tree"

    def __init__(self, base: PreTrainedModel, context: int, encoder: Encoder | None = None) -> None:
        """Made from the base model before PEFT wraps it."""
        super().__init__(context)
        self._model = SamplingModel(base, base.dtype, encoder)
        self._prefixes, self._batch = PrefixCache(self._model), Batch(self._model)
        self._token_bytes = math.prod(self._model.cache_shape(1)) * base.dtype.itemsize
        self._budget = 0

    def _wake(self) -> None:
        # OpenMP's threads sleep between operations once there are more of them than cores, and waking them makes a
        # step a third slower. This ends the caller's idle ones, which start again when it next needs them.
        if not self._thread and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
            pause(OMP_PAUSE_SOFT)
        super()._wake()

    def _load(self, model: Weights, version: int) -> None:
        if isinstance(model, PeftModel):
            self._model.load_lora(model)
        else:
            self._model.load_whole(model)
        self._prefixes = PrefixCache(self._model)

    def _step(self) -> bool:
        self._start(self._admitted())
        if rows := self._batch.rows:
            draw(self._batch.step(self._model), [row.requests for row in rows])
            self._batch.regroup([self._branches(index) for index in range(len(rows))])
        if not rows:
            self._batch = Batch(self._model)
        return bool(rows)

    def _admitted(self) -> list[Request]:
        running = [request for row in self._batch.rows for request in row.requests]
        # Prompts take a pass over the weights, so several wait to share one.
        if not self._waiting or len(running) + min(len(self._waiting), MAX_REQUESTS // 4) > MAX_REQUESTS:
            return []
        if not running:
            self._budget = cache_budget("cpu")
        prompts, longest = {tuple(each.prompt) for each in running}, max(map(_own, running), default=0)
        admitted: list[Request] = []
        while (count := len(running) + len(admitted)) < MAX_REQUESTS and (request := self._next_waiting()):
            prompts.add(tuple(request.prompt))
            longest = max(longest, _own(request))
            if count and (sum(map(len, prompts)) + (count + 1) * longest) * self._token_bytes > self._budget:
                break
            admitted.append(self._admit())
        return admitted

    def _start(self, requests: list[Request]) -> None:
        if not requests:
            return
        if self._prefixes.size * self._token_bytes > min(PREFIX_BYTES, self._budget / 2):
            self._prefixes = PrefixCache(self._model)
        groups = alike(requests)
        # A prompt's last token goes in with the next step, which gives its logits.
        paths = self._prefixes.prefill([group[0].prompt[:-1] for group in groups])
        self._batch.join(groups, paths, self._prefixes)

    def _branches(self, index: int) -> list[list[Request]]:
        """The row's unfinished requests, by their newest token."""
        row, branches = self._batch.rows[index], defaultdict(list)
        for request in row.requests:
            if not request.future.done():
                branches[request.token_ids[-1]].append(request)
            elif row.origin is self._prefixes and not request.future.cancelled():
                # The conversation's next turn begins with it.
                self._prefixes.remember(request.prompt + request.token_ids[:-1], self._batch.cache(index))
        return list(branches.values())


def _own(request: Request) -> int:
    """About the most tokens that its own cache can come to."""
    return min(len(request.prompt), SHARED_TOKENS) + request.decoding.max_new_tokens
