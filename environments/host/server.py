"""The host process: `python -m environments.host.server SOCKET`. Only here does an environment's library run."""

import json
import os
import resource
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from environments.adapters.registry import adapter_class, open_environment
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Episode,
    Judgement,
    Player,
    QuestionEpisode,
    Reply,
    Task,
    Traits,
    Turn,
)
from environments.host.wire import encode, task_from, traits_from
from runs.runtimes.processes import die_with_parent

# The graders need Heldout's libraries, which a package's Python lacks.
if TYPE_CHECKING:
    from environments.graders import Grade, Grader

# A slow generator hands over what it has, so that a batch needs little longer than one task.
BATCH_SECONDS = 0.25
# A reply such as "[0] * 10**10" must not take the worker's memory.
EXECUTING_MEMORY_BYTES = 2 * 1024**3


class Host:
    """Each public method is a call. Several episodes may be in theirs at once, but no episode in two."""

    _environment: Environment

    def __init__(self) -> None:
        self._episodes: dict[int, Episode] = {}
        self._players: dict[int, Player | None] = {}
        # For each seed, its stream and how many tasks that has given.
        self._streams: dict[int, tuple[Iterator[Task], int]] = {}

    def grade(self, grader: dict[str, Any], submission: dict[str, Any]) -> "Grade":
        """With no environment."""
        from environments.graders import Submission

        opened = _grader(grader)
        assert opened is not None
        return opened.grade(Submission(**submission))

    def declare(self, adapter: str, name: str, settings: dict[str, Any]) -> Traits:
        return adapter_class(adapter).declare(name, settings)

    def open(
        self,
        adapter: str,
        name: str,
        settings: dict[str, Any],
        grader: dict[str, Any],
        system_prompt: str,
        traits: dict[str, Any],
    ) -> Traits:
        declared = traits_from(traits)
        if declared.executes_replies:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_DATA, (EXECUTING_MEMORY_BYTES, EXECUTING_MEMORY_BYTES))
        opened = _grader(grader, system_prompt, declared.needs_network)
        self._environment = open_environment(adapter, name, settings, opened)
        return self._environment.refine(declared)

    def tasks(self, seed: int, offset: int, count: int) -> list[Task]:
        stream, position = self._streams.pop(seed, (iter(()), -1))
        if position != offset:
            stream = islice(self._environment.tasks(seed), offset, None)
        tasks, deadline = [], time.monotonic() + BATCH_SECONDS
        for task in islice(stream, count):
            tasks.append(task)
            if time.monotonic() > deadline:
                break
        self._streams[seed] = stream, offset + len(tasks)
        return tasks

    def start(self, episode: int, task: dict[str, Any]) -> dict[str, Any]:
        opened = self._episodes[episode] = self._environment.episode(task_from(task))
        return {"messages": opened.start(), "tools": opened.tools(), "is_question": isinstance(opened, QuestionEpisode)}

    def restore(self, episode: int, task: dict[str, Any], replies: list[dict[str, Any]]) -> None:
        self.start(episode, task)
        if any(isinstance(self.step(episode, reply), Judgement) for reply in replies):
            raise EnvironmentFailure("The episode was lost with its process, and went differently when restored.")

    def step(self, episode: int, reply: dict[str, Any]) -> Turn | Judgement:
        response = self._episodes[episode].step(Reply(**reply))
        if not isinstance(response, Turn | Judgement):
            raise TypeError(f"a step must return a Turn or a Judgement, not {type(response).__name__}")
        if isinstance(response, Judgement):
            self.discard(episode)
        return response

    def judge_group(self, episode: int, others: list[int], replies: list[dict[str, Any]]) -> list[Judgement]:
        """Ends several attempts at the question of `episode`."""
        question = self._episodes[episode]
        assert isinstance(question, QuestionEpisode)
        for member in (episode, *others):
            self.discard(member)
        return question.judge_group([Reply(**reply) for reply in replies])

    def stop(self, episode: int, reason: str) -> Judgement | None:
        judgement = self._episodes[episode].stop(reason)
        self.discard(episode)
        return judgement

    def advise(self, episode: int, task: dict[str, Any], messages: list[Any]) -> Reply | None:
        if episode not in self._players:
            self._players[episode] = self._environment.solution(task_from(task))
        player = self._players[episode]
        return player(messages) if player else None

    def discard(self, episode: int) -> None:
        self._players.pop(episode, None)
        if opened := self._episodes.pop(episode, None):
            # Its result stands, even if it cannot clear up.
            with suppress(Exception):
                opened.close()

    def close(self) -> None:
        for episode in list(self._episodes):
            self.discard(episode)
        with suppress(Exception):
            self._environment.close()


def _grader(spec: dict[str, Any], system_prompt: str = "", has_network: bool = False) -> "Grader | None":
    if spec.get("kind") == "environment":
        return None
    from environments.graders import GRADERS

    if spec.get("kind") in GRADERS:
        return GRADERS[spec["kind"]]
    # These would double the time that every other host takes to start.
    from environments.graders.composed import open_grader
    from environments.graders.spec import GraderSpec

    return open_grader(GraderSpec.model_validate(spec), system_prompt, has_network)


def serve(channel: socket.socket) -> None:
    """Each call is answered as soon as it is done. One in a thread of the pool does not hold up the next."""
    host, pool, sending = Host(), None, threading.Lock()

    def respond(request: dict[str, Any]) -> None:
        answer = _answer(getattr(host, request["call"]), request["number"], request["arguments"])
        with sending:
            channel.sendall(answer)

    with suppress(OSError), channel.makefile("rb") as lines:
        for request in map(json.loads, lines):
            if request["threads"] == 1:
                respond(request)
            else:
                pool = pool or ThreadPoolExecutor(request["threads"])
                pool.submit(respond, request)
    host.close()


def _answer(call: Callable[..., Any], number: int, arguments: dict[str, Any]) -> bytes:
    try:
        return encode({"number": number, "value": call(**arguments)})
    except EnvironmentFailure as failure:
        return encode({"number": number, "error": str(failure)})
    except BaseException as error:  # An executed reply can be "exit()".
        cause = traceback.format_exception_only(error)[-1].strip()
        return encode({"number": number, "error": f"The environment failed: {cause:.2000}"})


if __name__ == "__main__":
    die_with_parent()
    os.set_inheritable(int(sys.argv[1]), False)
    serve(socket.socket(fileno=int(sys.argv[1])))
    # A library's threads could keep the process alive.
    os._exit(0)
