"""Makes calls on an environment's host process, and starts another when that one is lost."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from environments.episodes import EnvironmentFailure, Traits
from environments.host import sandbox
from environments.host.declaration import OPENING_SECONDS
from environments.host.process import HostLost, HostProcess
from environments.host.wire import traits_from

Answer = dict[str, Any]


class Connection:
    def __init__(self, opening: dict[str, Any], traits: Traits, inputs: Path | None) -> None:
        self._opening, self._declared, self._inputs = opening | {"traits": traits}, traits, inputs
        self._refined: Traits | None = None
        self._host: HostProcess | None = None
        self._is_ready = False
        # Counts the processes that have ended. An episode of an earlier generation is no longer in the host.
        self.generation = 0
        self._launch()

    @property
    def traits(self) -> Traits:
        """The first use waits for the environment to open. If it cannot, the next call says why."""
        if self._refined is None:
            with suppress(EnvironmentFailure):
                self._ready()
            self._refined = self._refined or self._declared
        return self._refined

    def _ready(self) -> HostProcess:
        host = self._host or self._launch()
        if not self._is_ready:
            answer = self._receive(host, OPENING_SECONDS)
            if "error" in answer:
                self.close()
                raise EnvironmentFailure(answer["error"])
            self._refined, self._is_ready = traits_from(answer["value"]), True
        return host

    def call(self, name: str, arguments: list[dict[str, Any]], threads: int, timeouts: int = 1) -> dict[int, Answer]:
        """Each answer has a `value` or an `error`. A call that had not begun when the process was lost has none.

        A call may take the environment's timeout `timeouts` times over.
        """
        answers: dict[int, Answer] = {}
        try:
            host = self._ready()
        except EnvironmentFailure as failure:
            return {index: {"error": str(failure)} for index in range(len(arguments))}
        try:
            request = {"call": name, "arguments": arguments, "threads": threads}
            for answer in self._answers(host, request, timeouts * self.traits.timeout_seconds):
                answers[answer["index"]] = answer
        except HostLost as lost:
            unanswered = [index for index in range(len(arguments)) if index not in answers]
            answers |= {index: {"error": str(lost)} for index in unanswered[:threads]}
        return answers

    def close(self) -> None:
        if self._host and self._is_ready:
            self._host.end()
        elif self._host:
            self._host.end(patience=0)
        self._forget()

    def _answers(self, host: HostProcess, request: dict[str, Any], seconds: float) -> Iterator[Answer]:
        host.send(request, seconds)
        for _ in request["arguments"]:
            yield self._receive(host, seconds)

    def _receive(self, host: HostProcess, seconds: float) -> Answer:
        try:
            return host.receive(seconds)
        except HostLost:
            self._forget()
            raise

    def _launch(self) -> HostProcess:
        self._host = HostProcess(self._declared, confine=sandbox.is_available(), inputs=self._inputs)
        self._host.send({"call": "open", "arguments": [self._opening]}, OPENING_SECONDS)
        return self._host

    def _forget(self) -> None:
        self._host, self._is_ready = None, False
        self.generation += 1
