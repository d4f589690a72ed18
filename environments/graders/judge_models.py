"""The models that judge: endpoints, and models from the hub, each in a process of its own."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress

from environments.episodes import EnvironmentFailure
from environments.graders.spec import GraderSpec
from runs.protocol.endpoints import Chat, ChatFailed, ChatReply, ChatRequest, endpoint_name

BATCH = 8


class JudgeModels:
    """A `Chat` with the judges of these graders. Local ones are loaded at once, or it raises `EnvironmentFailure`."""

    def __init__(
        self, graders: Iterable[GraderSpec], endpoints: Chat, variables: Mapping[str, str] | None = None
    ) -> None:
        """`variables` are the environment of the local ones, by default this process's."""
        self._endpoints = endpoints
        self._local: dict[str, _LocalModel] = {}
        names = {name for grader in graders for name in grader.judge_models if endpoint_name(name) is None}
        try:
            for name in sorted(names):
                self._local[name] = _LocalModel(name, variables or os.environ)
            for model in self._local.values():
                model.wait_until_loaded()
        except BaseException:
            self.close()
            raise

    def __call__(self, model: str, request: ChatRequest) -> ChatReply:
        return self._local[model].chat(request) if model in self._local else self._endpoints(model, request)

    def close(self) -> None:
        for model in self._local.values():
            model.close()


class _LocalModel:
    """Requests that wait together go as one batch, on one line. The process ends when its input does."""

    def __init__(self, name: str, variables: Mapping[str, str]) -> None:
        self._name = name
        command = [sys.executable, "-P", "-m", "training.judge", name]
        variables = {**variables, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
        self._waiting: deque[tuple[ChatRequest, Future[ChatReply]]] = deque()
        self._asking = threading.Lock()

    def wait_until_loaded(self) -> None:
        assert self._process.stdout
        if problem := json.loads(self._process.stdout.readline() or '"Its process ended."'):
            raise EnvironmentFailure(f"The judge {self._name} could not be loaded. {problem}")

    def chat(self, request: ChatRequest) -> ChatReply:
        answer: Future[ChatReply] = Future()
        self._waiting.append((request, answer))
        with self._asking:
            while not answer.done():
                self._ask([self._waiting.popleft() for _ in range(min(len(self._waiting), BATCH))])
        return answer.result()

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._asking, self._process:
            pass

    def _ask(self, batch: list[tuple[ChatRequest, Future[ChatReply]]]) -> None:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps([request.model_dump() for request, _ in batch]).encode() + b"\n")
            self._process.stdin.flush()
            replies = json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            replies = ["Its process has ended."] * len(batch)
        for (_, answer), reply in zip(batch, replies, strict=True):
            if isinstance(reply, str):
                answer.set_exception(ChatFailed(f"The judge {self._name} gave no answer. {reply}"))
            else:
                answer.set_result(ChatReply(**reply))
