"""A session on an OpenEnv server. It is a WebSocket, because a step over plain HTTP meets a fresh environment."""

import json
import socket
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

from environments.adapters.hosts import port_of
from environments.adapters.servers.http import MAX_ANSWER_BYTES, Server, ServerRefused
from environments.episodes import EnvironmentFailure

FULL = "CAPACITY_REACHED"
RETRY_SECONDS = 0.25
CLOSING_SECONDS = 5


class Rejected(EnvironmentFailure):
    """The server answered with an error."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(f"The server answered {error.get('code')}: {error.get('message')!s:.500}")
        self.error, self.code = error, error.get("code")


class Session:
    def __init__(self, server: Server) -> None:
        self._server, self._opened = server, ExitStack()
        self._socket = _connect(server, self._opened)

    def ask(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        try:
            # A server that is full says so and hangs up. What it said can still be read.
            with suppress(ConnectionClosed):
                self._socket.send(json.dumps({"type": kind} | ({} if data is None else {"data": data})))
            answer = json.loads(self._socket.recv(self._server.timeout))
        except (ConnectionClosed, OSError) as error:
            raise self._server.unreachable(error) from error
        if answer["type"] == "error":
            raise Rejected(answer["data"])
        return answer["data"]

    def close(self) -> None:
        from websockets.exceptions import ConnectionClosed

        # The server hangs up once it has freed the place, which the next episode may need at once.
        with suppress(ConnectionClosed, OSError):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(CLOSING_SECONDS)
        self._opened.close()


def free_session(server: Server) -> Session:
    """Waits while others have all of the server's places."""
    deadline = time.monotonic() + server.timeout
    while True:
        try:
            return _admitted(server)
        except Rejected as rejection:
            if rejection.code != FULL or time.monotonic() > deadline:
                raise
        time.sleep(RETRY_SECONDS)


def capacity_of(server: Server, wanted: int) -> int:
    """A server tells its limit only when it is reached. The library's default is one."""
    with ExitStack() as sessions:
        try:
            for _ in range(wanted):
                sessions.enter_context(closing(_admitted(server)))
        except Rejected as rejection:
            if rejection.code != FULL:
                raise
            return min(wanted, rejection.error.get("max_sessions") or 1)
    return wanted


def _admitted(server: Server) -> Session:
    """Only an answer shows that the server had room. An environment may well have no state before its reset."""
    session = Session(server)
    try:
        session.ask("state")
    except EnvironmentFailure as failure:
        if not (isinstance(failure, Rejected) and failure.code in ("EXECUTION_ERROR", "VALIDATION_ERROR")):
            session.close()
            raise
    return session


def _connect(server: Server, opened: ExitStack) -> Any:
    from websockets.exceptions import InvalidStatus, WebSocketException
    from websockets.sync.client import connect

    address = server.address
    url = address._replace(scheme=address.scheme.replace("http", "ws")).geturl() + "/ws"
    try:
        # Given a socket, the library can reach no other: neither a proxy nor the target of a redirect.
        connected = socket.create_connection((str(address.hostname), port_of(address)), server.timeout)
        connected.settimeout(None)
        # A server that computes in its event loop answers no ping, and is not dead.
        limits: dict[str, Any] = {"open_timeout": server.timeout, "close_timeout": CLOSING_SECONDS}
        return opened.enter_context(
            connect(url, sock=connected, ping_interval=None, max_size=MAX_ANSWER_BYTES, **limits)
        )
    except InvalidStatus as refusal:
        raise ServerRefused(url, refusal.response.status_code, "Episodes need this WebSocket.") from None
    except (WebSocketException, OSError, ValueError) as error:
        raise server.unreachable(error) from error
