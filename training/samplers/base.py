"""The one way in which baseline, training and evaluation get text from a model."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np
import psutil
import torch
from peft import PeftModel
from transformers import PreTrainedModel

from training.workspace import SamplerFailure

# With a LoRA adapter, or with every weight trained.
Weights: TypeAlias = PeftModel | PreTrainedModel


class PromptTooLong(Exception):
    """It fails one request, and the sampler goes on."""


@dataclass(frozen=True)
class Completion:
    # With the end-of-turn token, if one was sampled.
    token_ids: list[int]
    # Of each token, after the temperature and before top-p (in vLLM, after it). If greedy, at a temperature of 1.
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]
    # Of the weights that began it. Newer ones may have ended it.
    version: int = 0


@dataclass(frozen=True)
class StopText:
    """Ends a reply once it has been written, in whatever tokens."""

    text: str
    decode: Callable[[Sequence[int]], str]

    def ends(self, token_ids: Sequence[int]) -> bool:
        return self.text in self.decode(token_ids[-len(self.text) :])


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    # 0 is greedy. Only this and `top_p` shape the distribution, whatever the model suggests.
    temperature: float
    # Every end-of-turn token that the model or its template declares.
    stop_ids: frozenset[int]
    top_p: float = 1.0
    stop_text: StopText | None = None

    def stops(self, token_ids: Sequence[int]) -> bool:
        return token_ids[-1] in self.stop_ids or bool(self.stop_text and self.stop_text.ends(token_ids))

    def completion(self, token_ids: list[int], logprobs: list[float], version: int = 0) -> Completion:
        return Completion(token_ids, logprobs, "stop" if self.stops(token_ids) else "length", version)


@dataclass(eq=False)
class Request:
    prompt: list[int]
    decoding: Decoding
    chance: np.random.Generator
    # It stays pending until it has its result, so that it can be cancelled in the middle of a reply.
    future: Future[Completion] = field(default_factory=Future)
    version: int = 0
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def tokens_left(self) -> int:
        return self.decoding.max_new_tokens - len(self.token_ids)

    def add(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if not self.tokens_left or self.decoding.stops(self.token_ids):
            self.finish()

    def finish(self) -> None:
        with suppress(InvalidStateError):
            self.future.set_result(self.decoding.completion(self.token_ids, self.logprobs, self.version))

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


def alike(requests: Sequence[Request]) -> list[list[Request]]:
    """Groups whose first tokens have one distribution."""
    groups = defaultdict(list)
    for request in requests:
        groups[request.decoding.temperature, request.decoding.top_p, *request.prompt].append(request)
    return list(groups.values())


def cache_budget(device: str) -> int:
    """Up to half of the free bytes. It is a power of two, so that small changes in those do not change the batches."""
    if device == "cuda":
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    else:
        free = psutil.virtual_memory().available
    return 1 << max(free.bit_length() - 2, 0)


class Sampler:
    """Any thread may use it. It starts on the base model, as version 0, and works on a thread of its own."""

    # Goes into the provenance and the decoding conditions.
    name: str

    def __init__(self, context: int) -> None:
        # The most tokens that a prompt and its reply can have together.
        self.context = context
        self._version = 0
        self._arrived: list[Request] = []
        # Only the sampler's thread uses this.
        self._waiting: deque[Request] = deque()
        self._unfinished: set[Request] = set()
        self._loads: deque[tuple[Weights, int, Future[None]]] = deque()
        self._holds = 0
        self._failure: BaseException | None = None
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None

    def submit(self, prompt_ids: Sequence[int], decoding: Decoding, seed: int) -> Future[Completion]:
        """The reply is cut off at the end of the context. Any exception but `PromptTooLong` has ended the sampler."""
        room = self.context - len(prompt_ids)
        limited = replace(decoding, max_new_tokens=min(room, decoding.max_new_tokens))
        request = Request(list(prompt_ids), limited, np.random.default_rng(seed % 2**64))
        with self._lock:
            if self._failure:
                request.fail(self._failure)
            elif room < 1:
                sizes = f"{len(prompt_ids):,} tokens, and the context has room for {self.context:,}"
                request.fail(PromptTooLong(f"The prompt has {sizes}."))
            else:
                self._unfinished.add(request)
                request.future.add_done_callback(lambda _: self._unfinished.discard(request))
                self._arrived.append(request)
                self._wake()
        return request.future

    def sample(self, prompts: Sequence[Sequence[int]], decoding: Decoding, seed: int = 0) -> list[Completion]:
        """One completion for each prompt, in order. A prompt that is repeated is sampled independently."""
        with self.together():
            futures = [self.submit(prompt, decoding, own) for own, prompt in enumerate(prompts, seed << 32)]
        return [future.result() for future in futures]

    @contextmanager
    def together(self) -> Iterator[None]:
        """What is submitted inside starts as one batch. Rounding depends on the batch, so this makes it repeatable."""
        with self._lock:
            self._holds += 1
        try:
            yield
        finally:
            with self._lock:
                self._holds -= 1
                self._wake()

    def load_weights(self, model: Weights, version: int) -> None:
        """Returns once the sampler has its own copy. It does not wait for replies that have begun."""
        loaded = Future[None]()
        with self._lock:
            if self._failure:
                raise self._failure
            self._loads.append((model, version, loaded))
            self._wake()
        loaded.result()

    def ended_with(self, error: BaseException) -> bool:
        return error is self._failure

    def close(self) -> None:
        with self._lock:
            self._failure = self._failure or SamplerFailure("The sampler was closed.")
            thread = self._thread
            for request in list(self._unfinished):
                request.future.cancel()
        if thread:
            thread.join()

    def _load(self, model: Weights, version: int) -> None:
        raise NotImplementedError

    def _step(self) -> bool:
        """Admits what fits of `_waiting` and makes some progress. Returns whether any reply is still under way."""
        raise NotImplementedError

    def _next_waiting(self) -> Request | None:
        """The oldest that is still wanted. It stays in the queue."""
        while self._waiting and self._waiting[0].future.done():
            self._waiting.popleft()
        return self._waiting[0] if self._waiting else None

    def _admit(self) -> Request:
        request = self._waiting.popleft()
        request.version = self._version
        return request

    def _wake(self) -> None:
        if not (self._thread or self._failure):
            self._thread = threading.Thread(target=self._work, name="sampler")
            self._thread.start()

    def _work(self) -> None:
        """The thread ends when it is idle, and with it the threads that torch keeps for it."""
        busy = False
        try:
            # A new thread takes over the process's number of threads only when it asks for it.
            torch.get_num_threads()
            with torch.no_grad():
                while self._take_arrivals(busy):
                    while self._loads:
                        model, version, loaded = self._loads[0]
                        self._load(model, version)
                        self._version = version
                        self._loads.popleft()
                        loaded.set_result(None)
                    busy = self._step()
        except BaseException as error:
            self._fail(error)
            for _, _, loaded in self._loads:
                loaded.set_exception(self._failure)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            failure = self._failure = self._failure or error
        for request in list(self._unfinished):
            request.fail(failure)

    def _take_arrivals(self, busy: bool) -> bool:
        """Whether there is work to do."""
        with self._lock:
            if self._failure:
                raise self._failure
            if not self._holds:
                self._waiting += self._arrived
                self._arrived.clear()
            if not (busy or self._waiting or self._loads):
                self._thread = None
            return self._thread is not None
