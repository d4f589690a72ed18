"""Runs the rollouts of every phase as coroutines on one thread, beside the trainer's and the sampler's."""

import asyncio
import threading
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from random import Random
from typing import TypeVar

from training.samplers.base import Completion, Decoding, Sampler

T = TypeVar("T")


class RolloutWorkers:
    def __init__(self, sampler: Sampler | None) -> None:
        self._sampler = sampler
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True)
        self._thread.start()
        self._batch: ExitStack | None = None
        self._requests = 0
        # The sampler's idle time so far, and since when it has had no request. One value, for other threads to read.
        self._idle: tuple[float, float | None] = 0, time.monotonic()

    def submit(self, work: Coroutine[None, None, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def sample(self, prompt: Sequence[int], decoding: Decoding, context: int, seed: str) -> Completion:
        """The prompt must leave room for a token in `context`. The same `seed` gives the same random numbers."""
        assert self._sampler
        if self._batch is None:
            # Requests that are made in one turn of the loop start together, however the threads are scheduled.
            self._batch = ExitStack()
            self._batch.enter_context(self._sampler.together())
            self._loop.call_soon(self._release_batch)
        decoding = replace(decoding, max_new_tokens=min(decoding.max_new_tokens, context - len(prompt)))
        self._count(1)
        try:
            return await asyncio.wrap_future(self._sampler.submit(prompt, decoding, Random(seed).getrandbits(62)))
        finally:
            self._count(-1)

    def sampler_idle_seconds(self) -> float:
        """For how long, in all, no rollout has wanted anything of the sampler."""
        seconds, since = self._idle
        return seconds + (time.monotonic() - since if since else 0)

    def finish(self, cancel: bool = False) -> bool:
        """Returns when no rollout is under way, and says whether any was."""

        async def finish() -> bool:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others if cancel else ():
                task.cancel()
            return bool(await asyncio.gather(*others, return_exceptions=True))

        return self.submit(finish()).result()

    def close(self) -> None:
        self.finish(cancel=True)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _release_batch(self) -> None:
        assert self._batch is not None
        self._batch.close()
        self._batch = None

    def _count(self, change: int) -> None:
        self._requests += change
        self._idle = self.sampler_idle_seconds(), None if self._requests else time.monotonic()
