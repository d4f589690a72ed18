"""One trial, as Heldout's agent and environments share it. Harbor makes those itself, from names and plain values."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from environments.harbor.host.messages import Settings, TrialRequest, decode, encode

NO_BUILDING = (
    "Its image must be built, or it has a Compose file. Both act outside a sandbox, and so are for owners of the "
    "operator's team only. Push the image to a registry, and name it as docker_image in task.toml."
)


class Refused(Exception):
    """The message is a sentence about the task."""


@dataclass
class Session:
    settings: Settings
    request: TrialRequest
    writer: asyncio.StreamWriter
    inbox: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    is_cancelled: bool = False
    left_processes: bool = False
    stops: list[asyncio.Future[None]] = field(default_factory=list)

    def send(self, message: BaseModel) -> None:
        self.writer.write(encode(message))

    async def listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):
            while line := await reader.readline():
                self.inbox.put_nowait(decode(line))

    async def close(self) -> None:
        """Harbor does not wait for an environment's stop if it is cancelled meanwhile."""
        await asyncio.gather(*self.stops, return_exceptions=True)


current: ContextVar[Session] = ContextVar("session")


class Confined:
    """Comes before one of Harbor's environments, whose other attributes it uses."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.session = current.get()
        super().__init__(*args, **kwargs)

    async def start(self: Any, force_build: bool) -> None:
        request = self.session.request
        is_composed = (self.environment_dir / "docker-compose.yaml").exists()
        if not request.may_build and (is_composed or not self.task_env_config.docker_image):
            raise Refused(NO_BUILDING)
        await self.open(is_composed)
        await super().start(force_build)  # type: ignore[misc]
        if request.workdir:
            await self.ensure_dirs([request.workdir])
            self.task_env_config.workdir = request.workdir
        if (files := request.folder / "files").exists():
            await self.upload_dir(files, "/")

    async def stop(self: Any, delete: bool) -> None:
        self.session.stops.append(stopping := asyncio.ensure_future(self.close(super().stop)))  # type: ignore[misc]
        await asyncio.shield(stopping)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await _without_links(super().download_file(source_path, target_path), target_path)  # type: ignore[misc]

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await _without_links(super().download_dir(source_dir, target_dir), target_dir)  # type: ignore[misc]

    async def service_download_file(self, source_path: str, target_path: Path | str, **options: Any) -> None:
        copy = super().service_download_file(source_path, target_path, **options)  # type: ignore[misc]
        await _without_links(copy, target_path)

    async def service_download_dir(self, source_dir: str, target_dir: Path | str, **options: Any) -> None:
        copy = super().service_download_dir(source_dir, target_dir, **options)  # type: ignore[misc]
        await _without_links(copy, target_dir)

    async def service_download_dir_with_exclusions(self, *, target_dir: Path | str, **options: Any) -> None:
        copy = super().service_download_dir_with_exclusions(target_dir=target_dir, **options)  # type: ignore[misc]
        await _without_links(copy, target_dir)


async def _without_links(copy: Awaitable[None], target: Path | str) -> None:
    try:
        await copy
    finally:
        _remove_links(Path(target))


def _remove_links(path: Path) -> None:
    """On the host, a link that the agent has made would lead to the worker's own files, and a pipe would hang us."""
    if path.is_symlink() or (path.exists() and not (path.is_dir() or path.is_file())):
        path.unlink()
    elif path.is_dir():
        for each in list(path.iterdir()):
            _remove_links(each)
