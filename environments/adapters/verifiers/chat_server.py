"""The chat API at which verifiers finds its model, on the sandbox's own loopback. A model's name is an episode's."""

import json
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from environments.adapters.model_calls import Json, LoopEpisode, NoMoreTurns, completion_of

# On these words verifiers ends the episode and scores it.
NO_ROOM = "This model's maximum context length is used up."


class ChatServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.episodes: dict[str, LoopEpisode] = {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @contextmanager
    def serving(self, episode: LoopEpisode) -> Iterator[str]:
        self.episodes[model := f"policy-{secrets.token_hex(8)}"] = episode
        try:
            yield model
        finally:
            del self.episodes[model]


class _Handler(BaseHTTPRequestHandler):
    server: ChatServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        episode = self.server.episodes.get(request.get("model"))
        if episode is None or not self.path.endswith("/chat/completions"):
            return self._refuse(404, "Heldout serves only the episode's own model, through chat completions.")
        try:
            completion = completion_of(episode.ask(request).result())
        except NoMoreTurns:
            return self._refuse(400, NO_ROOM)
        if request.get("stream"):
            return self._send(200, "text/event-stream", f"data: {json.dumps(_chunk(completion))}\n\ndata: [DONE]\n\n")
        return self._send(200, "application/json", json.dumps(completion))

    def log_message(self, *_: Any) -> None:
        pass

    def _refuse(self, status: int, message: str) -> None:
        self._send(status, "application/json", json.dumps({"error": {"message": message}}))

    def _send(self, status: int, kind: str, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


def _chunk(completion: Json) -> Json:
    choice = completion["choices"][0]
    delta = choice.pop("message")
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    return completion | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
