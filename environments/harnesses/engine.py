"""Gathers the model calls of concurrent rollouts into batches for a policy."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from environments.harbor.task import HarborTask
from environments.harnesses.install import Installed

# A batch is complete when every rollout waits for the model, or when no call has come for this long.
BATCH_WAIT_SECONDS = 3
logger = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class Answer:
    message: Json
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    truncated: bool = False


class TooLong(Exception):
    """The prompt leaves no room for a reply."""


# An exception in an answer's place fails that call alone.
Policy = Callable[[list[Call]], list[Answer | Exception]]


@dataclass(eq=False)
class Connection:
    """One rollout's connection to the policy."""

    trial: RolloutSpec
    # Its place among the rollouts, which orders a batch.
    number: int
    # Why the policy could not answer, if it could not.
    outage: str | None = None
    too_long: str | None = None
    waiting: list[tuple[Call, Future[Answer]]] = field(default_factory=list)
    _asked_at: float | None = None
    _waited: float = 0

    def clock(self) -> float:
        """Stands still while the model is awaited, so that a slow or busy sampler costs the rollout no time."""
        return (self._asked_at or time.monotonic()) - self._waited

    def pause(self) -> None:
        self._asked_at = self._asked_at or time.monotonic()

    def resume(self) -> None:
        if self._asked_at and not self.waiting:
            self._waited += time.monotonic() - self._asked_at
            self._asked_at = None


class Engine:
    """Rollouts ask from any thread. The policy runs on the one that calls `serve`."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._connections: set[Connection] = set()
        self._changed = threading.Condition()
        self._last_call = 0.0

    def connect(self, connection: Connection) -> None:
        with self._changed:
            self._connections.add(connection)

    def disconnect(self, connection: Connection) -> None:
        with self._changed:
            self._connections.discard(connection)
            for _, future in connection.waiting:
                future.cancel()
            self._changed.notify()

    def ask(self, connection: Connection, messages: list[Json], tools: list[Json]) -> Future[Answer]:
        future: Future[Answer] = Future()
        with self._changed:
            if connection in self._connections:
                connection.waiting.append((Call(connection.trial, messages, tools), future))
                connection.pause()
                self._last_call = time.monotonic()
                self._changed.notify()
            else:
                future.cancel()
        return future

    def serve(self, seconds: float) -> None:
        """Answers one batch, if one is complete within that time."""
        with self._changed:
            if not self._changed.wait_for(self._has_batch, seconds):
                return
            connections = sorted((each for each in self._connections if each.waiting), key=lambda each: each.number)
            asked = [(connection, *each) for connection in connections for each in connection.waiting]
            for connection in connections:
                connection.waiting = []
        # A harness may have given up on a call.
        asked = [each for each in asked if each[2].set_running_or_notify_cancel()]
        for (connection, _, future), answer in zip(asked, self._answers([call for _, call, _ in asked]), strict=True):
            _deliver(connection, future, answer)
        with self._changed:
            for connection in connections:
                connection.resume()

    def _has_batch(self) -> bool:
        waiting = [bool(connection.waiting) for connection in self._connections]
        return any(waiting) and (all(waiting) or time.monotonic() - self._last_call > BATCH_WAIT_SECONDS)

    def _answers(self, calls: list[Call]) -> list[Answer | Exception]:
        try:
            return self._policy(calls) if calls else []
        except Exception as error:  # Whatever breaks in the policy is missing data, and never a wrong answer.
            logger.exception("The policy failed.")
            return [error] * len(calls)


def _deliver(connection: Connection, future: Future[Answer], answer: Answer | Exception) -> None:
    if isinstance(answer, Answer):
        future.set_result(answer)
        return
    if isinstance(answer, TooLong):
        connection.too_long = str(answer)
    else:
        connection.outage = f"{type(answer).__name__}: {answer}"
    future.set_exception(answer)
