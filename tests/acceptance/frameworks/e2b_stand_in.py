"""As much of E2B's API and of its sandboxes' daemon as Harbor uses, on loopback. A sandbox is a local container."""

import base64
import contextlib
import io
import json
import struct
import tarfile
import threading
import time
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import docker

from tests.acceptance.frameworks.containers import BASE

KEY = "e2b_" + "0" * 40
_FACTS = {"templateID": "template", "clientID": "client", "envdVersion": "0.4.0"}
_LISTED = {"cpuCount": 1, "memoryMB": 512, "diskSizeMB": 1, "state": "running", "pausedRetentionSeconds": None}
_LISTED |= {"startedAt": "2026-01-01T00:00:00Z", "endAt": "2026-01-02T00:00:00Z", "expiresAt": None}


class E2B(ThreadingHTTPServer):
    """Every template exists, and is the base image with /app."""

    def __init__(self, engine):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.engine, self.created, self.running, self.seconds = engine, [], {}, 0
        url = f"http://127.0.0.1:{self.server_port}"
        self.variables = {"E2B_API_KEY": KEY, "E2B_API_URL": url, "E2B_SANDBOX_URL": url, "E2B_HTTP_VERSION": "1.1"}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self):
        self.shutdown()
        for name in list(self.running):
            self.delete(name)
        super().server_close()

    def create(self, asked):
        options = {"detach": True, "network_mode": "none", "working_dir": "/app"}
        name = self.engine.containers.run(BASE, ["sleep", "infinity"], **options).id
        self.created.append(asked)
        self.running[name] = asked | {"began": time.monotonic()}
        return name

    def delete(self, name):
        self.engine.api.remove_container(name, force=True)
        self.seconds += time.monotonic() - self.running.pop(name)["began"]


class _Handler(BaseHTTPRequestHandler):
    def handle_one_request(self):
        with contextlib.suppress(OSError, docker.errors.DockerException):
            super().handle_one_request()

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path == "/files":
            self._answer(200, self._run(["cat", query["path"]]).output)
        elif url.path.endswith("/sandboxes"):
            wanted, found = dict(parse_qsl(query.get("metadata", ""))).items(), self.server.running.copy().items()
            named = [{"sandboxID": name, "metadata": asked["metadata"]} for name, asked in found]
            self._answer(200, [_FACTS | _LISTED | each for each in named if wanted <= each["metadata"].items()])
        else:
            self._answer(200, {"templateID": "template", "public": False})

    def do_DELETE(self):
        if is_known := (name := self.path.rpartition("/")[2]) in self.server.running:
            self.server.delete(name)
        self._answer(*((204, b"") if is_known else (404, {"code": 404, "message": "No such sandbox"})))

    def do_POST(self):
        path, body = urlsplit(self.path).path, self._body()
        if path.endswith("/sandboxes"):
            assert self.headers["X-API-Key"] == KEY
            self._answer(201, _FACTS | {"sandboxID": self.server.create(json.loads(body))})
        elif path == "/files":
            self._write(body)
        elif path.endswith("/Start"):
            self._start(json.loads(body[5:])["process"])
        else:
            self._describe(json.loads(body)["path"], is_listing=path.endswith("/ListDir"))

    def _write(self, body):
        form = BytesParser().parsebytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
        with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
            for part in form.get_payload():
                member, content = tarfile.TarInfo(part.get_filename().lstrip("/")), part.get_payload(decode=True)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        self._container().put_archive("/", data.getvalue())
        self._answer(200, [{"name": "", "type": "file", "path": each.get_filename()} for each in form.get_payload()])

    def _start(self, process):
        def frame(message, flags=0):
            self.wfile.write(struct.pack(">BI", flags, len(text := json.dumps(message).encode())) + text)

        self.send_response_only(200)
        self.send_header("Content-Type", "application/connect+json")
        self.end_headers()
        frame({"event": {"start": {"pid": 1}}})
        done = self._run(
            [process["cmd"], *process["args"]], environment=process.get("envs"), workdir=process.get("cwd")
        )
        frame({"event": {"data": {"stdout": base64.b64encode(done.output).decode()}}})
        frame({"event": {"end": {"exitCode": done.exit_code, "exited": True}}})
        frame({}, flags=2)

    def _describe(self, path, is_listing):
        depth = str(int(is_listing))
        found = self._run(["find", path, "-mindepth", depth, "-maxdepth", depth, "-printf", "%y%p\n"])
        kinds = {"d": "FILE_TYPE_DIRECTORY", "f": "FILE_TYPE_FILE"}
        if found.exit_code:
            return self._answer(404, {"code": "not_found", "message": path})
        entries = [{"type": kinds[line[0]], "path": line[1:]} for line in found.output.decode().splitlines()]
        return self._answer(200, {"entries": entries} if is_listing else {"entry": entries[0]})

    def _container(self):
        return self.server.engine.containers.get(self.headers["E2b-Sandbox-Id"])

    def _run(self, words, **options):
        return self._container().exec_run(words, **options)

    def _body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _answer(self, status, content):
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())
