"""Sampling through transformers' continuous batching, on a GPU without vLLM.

Its scheduler, paged cache and shared prefixes are used as they are. Its steps are taken on the sampler's thread, so
that weights change between two tokens. Tokens are drawn by `draw`: its own sampling has no greedy request beside a
sampled one, gives log-probabilities after top-p, and takes the trainer's random numbers.
"""

from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

from training.samplers.base import Request, Weights
from training.samplers.draw import draw
from training.samplers.generate import CopyingSampler
from training.workspace import SamplerFailure

# Without flash attention, a step multiplies each of its tokens with the keys of every request, so steps stay small.
MAX_REQUESTS, STEP_TOKENS, PAGE_TOKENS = 64, 512, 64


def is_batchable(config: PreTrainedConfig) -> bool:
    """The tests compare each of these with stock code. Hybrids are rejected, and Gemma 2 would lose its soft cap."""
    known = config.model_type in ("llama", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gpt_oss")
    return known and not getattr(config, "attn_logit_softcapping", None)


class _Drawing(ContinuousBatchingLogitsProcessor):
    """Leaves the drawn token as each request's likeliest."""

    def __init__(self, running: dict[str, Request]) -> None:
        self._running = running
        self._due: list[Request] = []

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        pass

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        # The cache is sized with made-up requests.
        names = [each.state.request_id for each in requests_with_new_token]
        self._due = [self._running[name] for name in names if name in self._running]
        return torch.empty(0)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        if self._due:
            draw(scores[: len(self._due)], [[request] for request in self._due])
            scores[range(len(self._due)), [request.token_ids[-1] for request in self._due]] = torch.inf
        return scores


class ContinuousSampler(CopyingSampler):
    name = "continuous"

    def __init__(self, base: PreTrainedModel, context: int, share: float) -> None:
        """The cache and a step's activations take that share of the memory that is free at the first request."""
        super().__init__(base, context)
        self._running: dict[str, Request] = {}
        config = ContinuousBatchingConfig(
            max_memory_percent=share,
            max_requests_per_batch=MAX_REQUESTS,
            max_batch_tokens=STEP_TOKENS,
            page_size=PAGE_TOKENS,
            # It would fetch and run kernels from the hub.
            auto_switch_to_flash=False,
            # A graph cannot hold `draw`.
            use_cuda_graph=False,
        )
        self._manager = self._model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), config)
        # It would seed the whole process again with each new cache.
        self._manager.distributed_helper.set_tp_seed = lambda *_: None
        processors = self._manager.logit_processor
        processors.logits_processor.append(_Drawing(self._running))
        processors.tensors_required, processors.do_processing = 1, True

    def _load(self, model: Weights, version: int) -> None:
        # New requests would share the prefixes of the old weights, so the cache goes, and replies fill a new one.
        self._manager.model = self._manager.batch_processor = None
        super()._load(model, version)
        self._manager.model = self._model.get_base_model() if isinstance(self._model, PeftModel) else self._model
        self._manager.switch_to_cb_friendly_attn(self._manager.model, auto_switch_to_flash=False)
        # Steps run on a stream of their own, which does not wait for the copies.
        torch.get_device_module(self._device).synchronize()
        for request in [self._remove(name) for name in list(self._running)]:
            request.version = request.version if request.token_ids else version
            self._add(request)

    def _add(self, request: Request) -> None:
        self._running[self._manager.add_request(request.prompt + request.token_ids)] = request

    def _remove(self, name: str) -> Request:
        self._manager.cancel_request(name)
        if processor := self._manager.batch_processor:
            # After a full cache it admits nothing until a request finishes, and does not count a cancelled one.
            processor.scheduler.block_new_requests = False
        return self._running.pop(name)

    def _step(self) -> bool:
        manager = self._manager
        for name in [name for name, request in self._running.items() if request.future.done()]:
            self._remove(name)
        while len(self._running) < MAX_REQUESTS and self._next_waiting():
            self._add(self._admit())
        if not self._running:
            # The update gets the cache's memory.
            manager.batch_processor = None
            return False
        if manager.batch_processor is None:
            manager.warmup()
        if manager.batch_processor.prepare_next_batch():
            manager._generation_step()
            manager.batch_processor.update_batch()
        # It knows of no limit or stop, so it ends a request only when that does not fit.
        while not manager.output_router.output_queue.empty():
            ended = manager.output_router.output_queue.get()
            if (request := self._running.get(ended.request_id)) and not request.future.done():
                raise SamplerFailure(f"The sampler has too little memory. {ended.error}")
        return True
