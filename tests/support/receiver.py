"""A webhook receiver on loopback, which keeps what it is sent."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@dataclass
class Message:
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.messages.append(Message(self.path, dict(self.headers), body))
        self.server.answering.wait()
        self.send_response(self.server.status)
        self.send_header("Location", f"{self.server.url}/moved")
        self.end_headers()

    def log_message(self, *args):
        pass


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.authority = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.authority}"
        self.messages = []
        self.status = 204
        self.answering = threading.Event()
        self.answering.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.answering.set()
        self.shutdown()
        self.server_close()


@pytest.fixture
def receiver(settings, monkeypatch):
    """The only host that webhooks and endpoints may reach."""
    with Receiver() as started:
        settings.WEBHOOK_HOSTS = [started.authority]
        monkeypatch.setenv("HELDOUT_ENDPOINT_HOSTS", started.authority)
        yield started
