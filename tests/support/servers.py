"""Real environment servers, each a process on a loopback port that the test holds."""

import os
import socket
import subprocess
import sys
import tempfile

import requests

from tests.support.commands import ROOT
from tests.support.waiting import wait_until

# OpenEnv does without gradio if it must, and importing it takes longer than all the tests.
SERVE = """
import socket, sys, uvicorn
sys.modules["gradio"] = None
config = uvicorn.Config(sys.argv[1], log_level="warning")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
"""
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}


class EnvironmentServer:
    """`app` is `module:attribute`, found from `folder`."""

    def __init__(self, app, folder=ROOT, port=0):
        self.app, self.folder, self.port = app, folder, port
        self.process = None

    @property
    def host(self):
        return f"127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"http://{self.host}"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Does nothing while it runs."""
        if self.process and self.process.poll() is None:
            return self
        with socket.create_server(("127.0.0.1", self.port)) as listener, tempfile.TemporaryFile("w+") as log:
            self.port = listener.getsockname()[1]
            self.process = subprocess.Popen(
                [sys.executable, "-c", SERVE, self.app, str(listener.fileno())],
                cwd=self.folder,
                env=os.environ | QUIET,
                pass_fds=[listener.fileno()],
                stdout=log,
                stderr=log,
            )
            wait_until(lambda: self.process.poll() is not None or self._answers(), 300, self.app)
            log.seek(0)
            assert self.process.poll() is None, log.read()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with requests.Session() as session:
            session.trust_env = False
            try:
                return session.get(f"{self.url}/health", timeout=5) is not None
            except requests.RequestException:
                return False
