"""A server on loopback that speaks the part of the Hugging Face hub's protocol that datasets need."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" * 6 + "1234"
TOKEN = "hf_the_teams_token"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, token = unquote(urlsplit(self.path).path), self.headers.get("Authorization")
        self.server.tokens.add(token)
        if about := re.fullmatch(r"/api/datasets/([^/]+/[^/]+)(?:/revision/(.+))?", path):
            self._describe(*about.groups())
        elif file := re.fullmatch(rf"/datasets/([^/]+/[^/]+)/resolve/{COMMIT}/(.+)", path):
            if self.server.datasets[file[1]].get("gated") and token != f"Bearer {TOKEN}":
                self._send(401, b"{}", **{"X-Error-Code": "GatedRepo"})
            else:
                self._send(302, b"", Location=f"/blobs/{file[1]}/{file[2]}")
        elif blob := re.fullmatch(r"/blobs/([^/]+/[^/]+)/(.+)", path):
            self._send(200, self.server.datasets[blob[1]]["files"][blob[2]])
        else:
            self._send(404, b"{}")

    def _describe(self, name, revision):
        if (dataset := self.server.datasets.get(name)) is None:
            return self._send(401, b"{}", **{"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", COMMIT):
            return self._send(404, b"{}", **{"X-Error-Code": "RevisionNotFound"})
        siblings = [
            {"rfilename": path, "size": dataset.get("size", len(data))} for path, data in dataset["files"].items()
        ]
        about = {"id": name, "sha": COMMIT, "siblings": siblings, "cardData": {"configs": dataset.get("configs")}}
        return self._send(200, json.dumps(about).encode())

    def _send(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(datasets):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.datasets, server.tokens, server.url = datasets, set(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
