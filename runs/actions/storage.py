"""Streams into Django's storage in flat memory, hashing exactly the bytes that are stored."""

import hashlib
from collections.abc import Iterator
from typing import Protocol
from uuid import uuid4

from django.core.files import File
from django.core.files.storage import default_storage

from runs.protocol.spec import StoredFile

BLOCK_BYTES = 1024 * 1024


class StorageUnavailable(OSError):
    """The server that holds the files is away, or refuses. It does not mean that a file is missing."""


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class _Hashing(File):
    def __init__(self, source: Readable) -> None:
        super().__init__(None)
        self._source = source
        self.hash = hashlib.sha256()
        self.length = 0

    def read(self, size: int = BLOCK_BYTES) -> bytes:
        block = self._source.read(size)
        self.hash.update(block)
        self.length += len(block)
        return block

    def chunks(self, chunk_size: int | None = None) -> Iterator[bytes]:
        return iter(self.read, b"")


def store(folder: str, path: str, source: Readable) -> StoredFile:
    """The key is random, so no user's text reaches the storage and a stored file is never overwritten."""
    key, content = f"{folder}/{uuid4().hex}", _Hashing(source)
    try:
        key = default_storage.save(key, content)
    except BaseException:
        default_storage.delete(key)
        raise
    return StoredFile(path=path, key=key, size=content.length, sha256=content.hash.hexdigest())
