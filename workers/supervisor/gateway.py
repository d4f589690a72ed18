"""Passes a job's requests to its endpoints, so that their keys and the run's money stay with the supervisor."""

import logging
import secrets
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from recipes.actions.endpoints import RunAccount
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
from workers.endpoints import MeteredChat

logger = logging.getLogger(__name__)


class Gateway(ThreadingHTTPServer):
    """Serves from its construction on. `on_limit` stops the run, before the job hears why."""

    request_queue_size = 4 * CONCURRENCY

    def __init__(self, run: Run, account: RunAccount, on_limit: Callable[[str], None]) -> None:
        self.chat, self.on_limit = MeteredChat(run.team, run.specification.endpoints, account), on_limit
        super().__init__(("127.0.0.1", 0), _Handler)
        self.price_per_hour = run.price_per_hour
        self.password = f"/{secrets.token_urlsafe()}"
        self.url = f"http://127.0.0.1:{self.server_port}{self.password}"
        threading.Thread(target=self.serve_forever, name="gateway", daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: Gateway

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if not (is_job := secrets.compare_digest(self.path.rpartition("/")[0].encode(), self.server.password.encode())):
            self.send_error(404)
        return is_job

    def do_GET(self) -> None:
        self._answer(200, str(self.server.price_per_hour))

    def do_POST(self) -> None:
        name = self.path.rpartition("/")[2]
        try:
            request = ChatRequest.model_validate_json(self.rfile.read(int(self.headers["Content-Length"])))
            status, text = 200, self.server.chat(PREFIX + name, request).model_dump_json()
        except LimitReached as limit:
            self.server.on_limit(str(limit))
            status, text = LIMIT_STATUS, str(limit)
        except ChatFailed as failure:
            status, text = FAILURE_STATUS, str(failure)
        except Exception:
            logger.exception("A request to the endpoint %s failed.", name)
            status, text = FAILURE_STATUS, f"The worker could not make a request to {name}. Its log says why."
        self._answer(status, text)

    def _answer(self, status: int, text: str) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: object) -> None:
        """The path holds the password."""
