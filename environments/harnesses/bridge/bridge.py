"""Runs a command with a loopback port that leads to the policy's socket: bridge.py PORT SOCKET INPUT COMMAND...

It runs in the sandbox, on the harness's Python.
"""

import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from threading import Thread


def copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while chunk := source.recv(65536):
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)


def serve(listener: socket.socket, path: str) -> None:
    while True:
        client, server = listener.accept()[0], socket.socket(socket.AF_UNIX)
        server.connect(path)
        for ends in ((client, server), (server, client)):
            Thread(target=copy, args=ends, daemon=True).start()


if __name__ == "__main__":
    port, path, given, *command = sys.argv[1:]
    Thread(target=serve, args=[socket.create_server(("127.0.0.1", int(port))), path], daemon=True).start()
    sys.exit(subprocess.call(command, stdin=Path(given).open("rb")))  # noqa: SIM115
