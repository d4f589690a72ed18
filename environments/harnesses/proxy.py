"""OpenEnv's capture proxy, on a unix socket. It translates the four wire APIs and records the token ids."""

import importlib
import importlib.util
import logging
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from environments.harnesses.capture import plain
from environments.harnesses.definition import HarnessError
from environments.harnesses.engine import Answer, Connection, Json, TooLong
from environments.harnesses.launch import MODEL, SOCKET_NAME

MAX_REQUEST_BYTES = 32 * 1024 * 1024
_ALIAS = "openenv_harness"


def _openenv(module: str) -> Any:
    """A module of `openenv.core.harness.capture`. Importing it by that name would first load Gradio, for seconds."""
    if _ALIAS not in sys.modules:
        if not ((found := importlib.util.find_spec("openenv")) and found.origin):
            raise HarnessError("Harnesses need the openenv package, which comes with Heldout's `openenv` extra.")
        package = sys.modules[_ALIAS] = ModuleType(_ALIAS)
        package.__path__ = [str(Path(found.origin).parent / "core" / "harness")]
    return importlib.import_module(f"{_ALIAS}.capture.{module}")


@dataclass(frozen=True)
class _Upstream:
    """Takes the place of the proxy's HTTP client, so that the policy needs no port."""

    connection: Connection
    model: str = MODEL

    async def completion(self, request: Json) -> Json:
        """The harness's own temperature and limits are not read: the recipe's hold for every call."""
        messages = [plain(message) for message in request.get("messages") or []]
        try:
            answer = await self.connection.ask(messages, request.get("tools") or [])
        except TooLong as error:
            body = {"error": {"code": "context_length_exceeded", "message": str(error)}}
            raise _openenv("upstream").UpstreamHTTPError(400, body) from None
        except Exception as error:
            raise _openenv("upstream").UpstreamError(str(error)) from None
        return _chat_completion(answer)


class _Upstreams:
    """Takes the place of the proxy's pool of clients."""

    async def resolve(self, upstream: _Upstream) -> tuple[_Upstream, str]:
        return upstream, "tokens"


def _chat_completion(answer: Answer) -> Json:
    reason = "tool_calls" if answer.message.get("tool_calls") else "length" if answer.truncated else "stop"
    # Rounding can leave a certain token just above zero, which the proxy rejects.
    logprobs = [{"token": "", "logprob": min(logprob, 0.0)} for logprob in answer.logprobs]
    choice = {"index": 0, "message": answer.message, "finish_reason": reason, "token_ids": answer.token_ids}
    read, written = len(answer.prompt_ids), len(answer.token_ids)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL,
        "prompt_token_ids": answer.prompt_ids,
        "choices": [choice | {"logprobs": {"content": logprobs}}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


@dataclass(frozen=True)
class Recording:
    """One rollout's session in the proxy."""

    session: Any

    @property
    def key(self) -> str:
        return str(self.session.session_id)

    @property
    def is_out_of_budget(self) -> bool:
        """The harness has asked for more turns or a longer context than it may have."""
        return bool(self.session.budget_stop_count)

    @property
    def upstream_errors(self) -> int:
        return int(self.session.upstream_errors)

    def export(self) -> Json:
        return dict(_openenv("export").export_session(self.session, include_messages=True))


class Proxy:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Sandboxes reach every route, so the administrative ones get a key that nobody is told.
        self.app = _openenv("server").create_app(model=MODEL, admin_key=secrets.token_hex(32), max_output_tokens=None)
        self.app.state.upstreams = _Upstreams()

    @contextmanager
    def recording(self, connection: Connection, turns: int) -> Iterator[Recording]:
        registry = self.app.state.registry
        session = registry.create(upstream=_Upstream(connection), capture_level="tokens", max_model_calls=turns)
        try:
            yield Recording(session)
        finally:
            registry.delete(session.session_id)

    async def __call__(self, scope: Json, receive: Any, send: Any) -> None:
        """The app, for requests of a bounded size."""
        size = 0

        async def bounded() -> Json:
            nonlocal size
            part: Json = await receive()
            size += len(part.get("body", b""))
            return part if size <= MAX_REQUEST_BYTES else {"type": "http.disconnect"}

        await self.app(scope, bounded, send)


@contextmanager
def open_proxy(folder: Path) -> Iterator[Proxy]:
    """Its socket goes in `folder`, which sandboxes mount. Keep that inside a folder that only we can enter."""
    proxy = Proxy(folder)
    import uvicorn

    logging.getLogger("intercept").setLevel(logging.ERROR)
    options = {"log_config": None, "access_log": False, "timeout_keep_alive": 3600, "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(proxy, interface="asgi3", lifespan="off", ws="none", **options))  # type: ignore[arg-type]
    with _listener(folder) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield proxy
        finally:
            server.should_exit = True
            thread.join()


def _listener(folder: Path) -> socket.socket:
    folder.mkdir()
    folder.chmod(0o755)
    listener, opened = socket.socket(socket.AF_UNIX), os.open(folder, os.O_RDONLY)
    # A socket's address has room for 107 bytes, and a run's folder may have a longer path.
    listener.bind(f"/proc/self/fd/{opened}/{SOCKET_NAME}")
    os.close(opened)
    (folder / SOCKET_NAME).chmod(0o666)
    listener.listen(1024)
    return listener
