"""A server on loopback that speaks the Hugging Face Hub's protocol for uploading a model over LFS."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_the_users_own_token"
COMMIT = "c0ffee" * 6 + "1234"
_REPO = "([^/]+/[^/]+)"


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        path, body = urlsplit(self.path).path, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub = self.server
        if path.startswith("/lfs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return self._send({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._send({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name, is_private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            status = 409 if name in hub.repos else 200
            hub.repos.setdefault(name, {"private": is_private, "files": {}})
            return self._send({"url": f"{hub.url}/{name}"}, status)
        if found := re.fullmatch(f"/api/models/{_REPO}", path):
            repo = hub.repos[found[1]]
            siblings = [{"rfilename": name} for name in repo["files"]]
            return self._send({"id": found[1], "sha": COMMIT, "private": repo["private"], "siblings": siblings})
        if path.endswith("/preupload/main"):
            files = json.loads(body)["files"]
            for file in files:
                is_large = file["path"].endswith((".safetensors", ".zip"))
                file |= {"uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            return self._send({"files": files})
        if path.endswith("/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/lfs/"}}}
            return self._send({"transfer": "basic", "objects": [each | upload for each in json.loads(body)["objects"]]})
        if found := re.fullmatch(f"/api/models/{_REPO}/commit/main", path):
            for file in [json.loads(line)["value"] for line in body.splitlines()][1:]:
                content = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                hub.repos[found[1]]["files"][file["path"]] = content
            return self._send({"commitUrl": f"{hub.url}/{found[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        return self._send({}, 200 if path == "/api/validate-yaml" else 404)

    do_GET = do_POST = do_PUT = _handle

    def _send(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repos, server.blobs, server.url = {}, {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
