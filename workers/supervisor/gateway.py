"""A job's way to what it may not hold: its endpoints' keys, the run's money, and the turns of a chat."""

import json
import logging
import secrets
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from django.db import connection

from recipes.actions.chats import next_question, store_answer
from recipes.actions.endpoints import RunAccount
from recipes.side_by_side import TURNS, Answer
from runs.models import Run
from runs.protocol.endpoints import (
    CONCURRENCY,
    FAILURE_STATUS,
    LIMIT_STATUS,
    PREFIX,
    ChatFailed,
    ChatRequest,
    LimitReached,
)
from runs.runtimes.cloud import SANDBOXES, Booking
from workers.endpoints import MeteredChat
from workers.outages import OUTAGES, RetriedTask
from workers.sandboxes import MeteredSandboxes

POLL_SECONDS = 0.25
# For the job to grade and report the last replies that it paid for. The run's deadline holds meanwhile.
LAST_REPLIES_SECONDS = 2
logger = logging.getLogger(__name__)


class Gateway(ThreadingHTTPServer):
    """Serves from its construction on. `on_limit` stops the run, before the job hears why."""

    request_queue_size = 4 * CONCURRENCY

    def __init__(self, run: Run, account: RunAccount, on_limit: Callable[[str], None]) -> None:
        self.chat, self.on_limit = MeteredChat(run.team, run.specification.endpoints, account), on_limit
        self.sandboxes = MeteredSandboxes(run.specification.cloud_sandbox or "", account)
        super().__init__(("127.0.0.1", 0), _Handler)
        self.run = run
        self.password = f"/{secrets.token_urlsafe()}"
        self.url = f"http://127.0.0.1:{self.server_port}{self.password}"
        threading.Thread(target=self.serve_forever, name="gateway", daemon=True).start()

    def wait_for_question(self) -> str:
        """Empty once the chat has been idle for too long. Waiting for the database counts, since it is billed too."""
        began, timeout = time.monotonic(), self.run.chat.idle_timeout
        while True:
            is_idle = time.monotonic() - began >= timeout
            try:
                if question := next_question(self.run.id, close=is_idle):
                    return question.model_dump_json()
            except OUTAGES:
                connection.close()
            if is_idle:
                return ""
            time.sleep(POLL_SECONDS)


class _Handler(BaseHTTPRequestHandler):
    server: Gateway

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if not (is_job := secrets.compare_digest(self.path.rpartition("/")[0].encode(), self.server.password.encode())):
            self.send_error(404)
        return is_job

    def do_GET(self) -> None:
        is_chat = self.path.endswith(f"/{TURNS}")
        self._answer(200, self.server.wait_for_question() if is_chat else str(self.server.run.price_per_hour))

    def do_PUT(self) -> None:
        answer = Answer.model_validate_json(self._body())
        storing = RetriedTask("store a chat's reply", lambda: store_answer(self.server.run, answer))
        while not storing.attempt():
            time.sleep(POLL_SECONDS)
        self._answer(200, "")

    def do_DELETE(self) -> None:
        self.server.sandboxes.settle(*json.loads(self._body()))
        self._answer(200, "")

    def do_POST(self) -> None:
        name = self.path.rpartition("/")[2]
        try:
            if name == SANDBOXES:
                status, text = 200, self.server.sandboxes.book(Booking.model_validate_json(self._body()))
            else:
                request = ChatRequest.model_validate_json(self._body())
                status, text = 200, self.server.chat(PREFIX + name, request).model_dump_json()
        except LimitReached as limit:
            time.sleep(LAST_REPLIES_SECONDS)
            self.server.on_limit(str(limit))
            status, text = LIMIT_STATUS, str(limit)
        except ChatFailed as failure:
            status, text = FAILURE_STATUS, str(failure)
        except Exception:
            logger.exception("A request to the endpoint %s failed.", name)
            status, text = FAILURE_STATUS, f"The worker could not make a request to {name}. Its log says why."
        self._answer(status, text)

    def _body(self) -> bytes:
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _answer(self, status: int, text: str) -> None:
        # Each request has a thread, and so a connection, of its own.
        connection.close()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        """The path holds the password."""
