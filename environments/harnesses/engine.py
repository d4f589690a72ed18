"""What passes between a harness and the policy that answers it."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from environments.harbor.task import HarborTask
from environments.harnesses.install import Installed

Json = dict[str, Any]


@dataclass(frozen=True)
class RolloutSpec:
    """The task and harness of one rollout."""

    task: HarborTask
    program: Installed


@dataclass(frozen=True)
class Call:
    """In the shape of OpenAI's chat API, whichever API the harness spoke. Every content is plain text."""

    trial: RolloutSpec
    messages: list[Json]
    tools: list[Json]
    # Of the task's steps, from 0.
    step: int = 0


@dataclass(frozen=True)
class Answer:
    message: Json
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    truncated: bool = False


class TooLong(Exception):
    """The prompt leaves no room for a reply."""


# It runs on the proxy's event loop. Whatever it raises fails that call alone.
Policy = Callable[[Call], Coroutine[None, None, Answer]]


@dataclass(eq=False)
class Connection:
    """One rollout's connection to the policy."""

    trial: RolloutSpec
    policy: Policy
    step: int = 0
    # Why the policy could not answer, if it could not.
    outage: str | None = None
    too_long: str | None = None
    _calls: set[asyncio.Task[Answer]] = field(default_factory=set)
    # The time spent on calls so far, and when those under way began. One value, since another thread reads it.
    _waited: tuple[float, float | None] = (0, None)

    def clock(self) -> float:
        """Stands still while the model is awaited, so that a slow or busy sampler costs the rollout no time."""
        seconds, since = self._waited
        return (since or time.monotonic()) - seconds

    async def ask(self, messages: list[Json], tools: list[Json]) -> Answer:
        seconds, since = self._waited
        self._waited = seconds, since or time.monotonic()
        self._calls.add(call := asyncio.create_task(self.policy(Call(self.trial, messages, tools, self.step))))
        try:
            return await call
        except TooLong as error:
            self.too_long = str(error)
            raise
        except Exception as error:  # Whatever breaks in the policy is missing data, and never a wrong answer.
            self.outage = f"{type(error).__name__}: {error}"
            raise
        finally:
            self._calls.remove(call)
            if not self._calls:
                self._waited = time.monotonic() - self.clock(), None

    def close(self) -> None:
        """The harness has ended, so nobody waits for the calls that are left."""
        for call in list(self._calls):
            call.get_loop().call_soon_threadsafe(call.cancel)
