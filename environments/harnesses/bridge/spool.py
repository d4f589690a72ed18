"""As bridge.py, where no socket leads to the policy: spool.py PORT FOLDER INPUT COMMAND...

Each request becomes a file in the folder. The worker fetches it, and puts the response beside it.
"""

import base64
import json
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread


class Relay(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        name, body = str(time.monotonic_ns()), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        asked = {"id": name, "method": self.command, "path": self.path, "headers": dict(self.headers)}
        (path := Path(sys.argv[2], name)).write_text(json.dumps(asked | {"body": base64.b64encode(body).decode()}))
        path.rename(path.with_suffix(".request"))
        while True:
            try:
                answer = json.loads(path.with_suffix(".response").read_bytes())
                break
            except (OSError, ValueError):
                # Until all of it has arrived, it is not JSON.
                time.sleep(0.02)
        self.send_response_only(answer["status"])
        self.send_header("Content-Type", answer["type"])
        self.end_headers()
        self.wfile.write(answer["body"].encode())

    do_GET = do_POST


if __name__ == "__main__":
    port, folder, given, *command = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    Thread(target=ThreadingHTTPServer(("127.0.0.1", int(port)), Relay).serve_forever, daemon=True).start()
    sys.exit(subprocess.call(command, stdin=Path(given).open("rb")))  # noqa: SIM115
