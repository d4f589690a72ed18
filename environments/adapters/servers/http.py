"""Requests to an allowed server, and to nowhere else: no redirect is followed and no proxy is used."""

import json
import re
from typing import Any

from environments.adapters.hosts import allowed_address
from environments.adapters.servers.options import ServerOptions
from environments.episodes import EnvironmentFailure

MAX_ANSWER_BYTES = 16 * 1024 * 1024


class ServerRefused(EnvironmentFailure):
    def __init__(self, url: str, status: int, detail: str) -> None:
        redirect = "It redirects, and no redirect is followed: give its final address."
        super().__init__(f"{url} answered {status}. {redirect if 300 <= status < 400 else detail[:500]}")
        self.status = status


class Server:
    def __init__(self, options: ServerOptions) -> None:
        import httpx

        self.address = allowed_address(options.url)
        self.timeout = options.timeout_seconds
        # A kept connection may be closed just as it is used again, and a step must not be sent twice.
        transport = httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
        self._client = httpx.Client(transport=transport, timeout=self.timeout, follow_redirects=False, trust_env=False)

    def ask(self, path: str, body: dict[str, Any] | None = None, *, session: str | None = None) -> Any:
        """A GET, or a POST if there is a body."""
        try:
            return json.loads(self.text(path, body, session=session))
        except ValueError:
            raise EnvironmentFailure(f"{self.address.geturl()}{path} did not answer with JSON.") from None

    def text(self, path: str, body: dict[str, Any] | None = None, *, session: str | None = None) -> str:
        import httpx

        url, content = self.address.geturl() + path, bytearray()
        headers = {"Content-Type": "application/json"} | ({"X-Session-ID": session} if session else {})
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with self._client.stream(method, url, content=sent, headers=headers) as response:
                for chunk in response.iter_bytes():
                    content += chunk
                    if len(content) > MAX_ANSWER_BYTES:
                        raise EnvironmentFailure(f"{url} answered with more than {MAX_ANSWER_BYTES >> 20} MiB.")
        except httpx.HTTPError as error:
            raise self.unreachable(error) from error
        if not response.is_success:
            raise ServerRefused(url, response.status_code, content.decode(errors="replace"))
        return content.decode(errors="replace")

    def unreachable(self, error: Exception) -> EnvironmentFailure:
        cause = str(error).rstrip(".") or type(error).__name__
        return EnvironmentFailure(f"The server at {self.address.geturl()} did not answer: {cause}.")

    def close(self) -> None:
        self._client.close()


def server_events(stream: str) -> list[tuple[str, str]]:
    """The name and data of each server-sent event. Data keeps its spaces, because a chunk may end inside a string."""
    events = []
    for block in re.sub(r"\r\n?", "\n", stream).split("\n\n"):
        fields = [line.partition(":")[::2] for line in block.split("\n")]
        if names := [value.strip() for field, value in fields if field == "event"]:
            events.append((names[-1], "\n".join(value.removeprefix(" ") for field, value in fields if field == "data")))
    return events
