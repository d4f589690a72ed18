"""Requests to any route of the API. Each can be retried without happening twice."""

from __future__ import annotations

import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from heldout.api.types import (
    FilePath,
    Json,
    SavedFile,
)
from heldout.errors import HeldoutError
from heldout.files import task_file
from heldout.reporting import to_json
from heldout.transport import FileBody, Transport, blocks, decoded, find_connection

LARGEST_PAGE = 1000
POLL_SECONDS = 1


class Requests:
    def __init__(
        self, url: str | None = None, token: str | None = None, *, retry_seconds: float = 60, timeout: float = 300
    ) -> None:
        self._connection = find_connection(url, token)
        self._transport = Transport(self._connection, retry_seconds, timeout)

    def get(self, path: str, **query: Any) -> Any:
        return self._transport.send("GET", _address(path, query), decoded)

    def rows(self, path: str, **query: Any) -> Iterator[Any]:
        """Every row of a list, page after page."""
        page = self.get(path, **query)
        yield from page["results"]
        while page["next"]:
            # Behind a proxy the console may not know its own address, so only the query is taken from it.
            page = self.get(f"{path}?{urlsplit(page['next']).query}")
            yield from page["results"]

    def post(self, path: str, body: Any = None, *, idempotency_key: str | None = None) -> Any:
        key = quote(idempotency_key, safe="!#$&'()*+,/:;=?@[] ") if idempotency_key else uuid.uuid4().hex
        headers = {"Content-Type": "application/json", "Idempotency-Key": key}
        return self._transport.send("POST", path, decoded, to_json({} if body is None else body).encode(), headers)

    def send(self, method: str, path: str, data: bytes | Path, content_type: str, /, **query: Any) -> Any:
        """A request whose body is bytes or a file, which is streamed."""
        send = partial(self._transport.send, method, _address(path, query), decoded)
        if isinstance(data, bytes):
            return send(data, {"Content-Type": content_type})
        with data.open("rb") as file:
            body = FileBody(file, os.fstat(file.fileno()).st_size)
            return send(body, {"Content-Type": content_type, "Content-Length": str(body.size)})

    def dependents(self, path: str) -> Json:
        """What deleting the run, recipe, task set, grader or upload at this path, such as `runs/ID/`, would touch."""
        return self.get(f"{path}dependents/")

    def delete(self, path: str, *, force: bool = False) -> None:
        """Deletes permanently. With `force`, even if ended runs depend on it."""
        self._transport.send("DELETE", _address(path, {"force": force or None}), decoded)

    def download(self, path: str, to: FilePath, *, sha256: str | None = None, **query: Any) -> SavedFile:
        """`to` is replaced only by a whole file. Returns its path, size and SHA-256."""
        target = Path(to)
        partial_file = target.with_name(f".heldout-{uuid.uuid4().hex}.part")
        try:
            digest = self._transport.send("GET", _address(path, query), partial(_save, partial_file))
            if sha256 not in (None, digest):
                raise HeldoutError(f"What the console sent for {target} does not match its recorded SHA-256.")
            partial_file.replace(target)
        finally:
            partial_file.unlink(missing_ok=True)
        return {"path": str(target), "size": target.stat().st_size, "sha256": digest}

    def upload(self, path: FilePath) -> Json:
        return self.send("POST", "uploads/", Path(path), "application/octet-stream", name=Path(path).name)

    def upload_task_file(self, path: FilePath) -> Json:
        """A folder goes as a zip of its tables, images and audio."""
        with task_file(Path(path)) as file:
            return self.upload(file)


def _address(path: str, query: Mapping[str, Any]) -> str:
    given = {name: str(value).lower() if isinstance(value, bool) else value for name, value in query.items()}
    text = urlencode({name: value for name, value in given.items() if value is not None}, True, errors="replace")
    return f"{path}?{text}" if text else path


def _save(path: Path, response: HTTPResponse) -> str:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for block in blocks(response):
            digest.update(block)
            file.write(block)
    return digest.hexdigest()
