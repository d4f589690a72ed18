"""Writes files, uploads and log chunks to Django's storage, in constant memory."""

import errno
import hashlib
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol
from uuid import UUID, uuid4

from django.core.files import File
from django.core.files.base import ContentFile
from django.core.files.storage import FileSystemStorage, default_storage
from django.db import transaction
from django.utils import timezone

from runs.actions.locks import lock_open_run
from runs.models import LogChunk, Upload
from runs.protocol.fields import inner_path
from runs.protocol.spec import StoredFile
from teams.access import require_role
from teams.models import Membership, Role
from teams.refusals import Conflict, Refused

BLOCK_BYTES = 1024 * 1024
# The database and the logs often share the storage's disk, so files leave this much of it free, or a tenth if less.
RESERVE_BYTES = 1024**3


class StorageUnavailable(OSError):
    """The server that holds the files is away, or refuses. It does not mean that a file is missing."""


class StorageFull(Refused):
    status = 507

    def __init__(self) -> None:
        super().__init__("The console has no room for this file. Ask its operator to free some disk space.")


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
        for block in iter(self.read, b""):
            if len(block) > _room():
                raise StorageFull
            yield block


class _Link(File):
    """Django moves a file that has a temporary path, instead of copying it."""

    def temporary_file_path(self) -> str:
        return str(self.name)


def is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def store(folder: str, path: str, source: Readable, size: int = 0, original: Path | None = None) -> StoredFile:
    """Hashes exactly the bytes that are stored.

    The key is random, so no user's text reaches the storage and a stored file is never overwritten.

    If a copy of the expected `size` would not fit, the storage shares the blocks of the `original`, to which nothing
    may write any more.
    """
    key, content = f"{folder}/{uuid4().hex}", _Hashing(source)
    try:
        key = default_storage.save(key, content) if size <= _room() else _link(key, content, original)
    except BaseException as error:
        default_storage.delete(key)
        if is_disk_full(error):
            raise StorageFull from None
        raise
    return StoredFile(path=path, key=key, size=content.length, sha256=content.hash.hexdigest())


def _room() -> float:
    if not isinstance(default_storage, FileSystemStorage):
        return math.inf
    root = Path(default_storage.path(""))
    disk = shutil.disk_usage(root if root.exists() else root.parent)
    return max(disk.free - min(RESERVE_BYTES, disk.total // 10), 0)


def _link(key: str, content: _Hashing, original: Path | None) -> str:
    # Through another name, someone could still change the file.
    if original is None or original.lstat().st_nlink > 1:
        raise StorageFull
    link = Path(default_storage.path(f"{key}.link"))
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(original, link, follow_symlinks=False)
    except OSError:
        raise StorageFull from None
    try:
        while content.read():
            pass
        return default_storage.save(key, _Link(None, str(link)))
    finally:
        link.unlink(missing_ok=True)


def store_upload(member: Membership, name: str, source: Readable, size: int = 0) -> Upload:
    require_role(member, Role.MEMBER)
    try:
        name = inner_path(name)
    except ValueError as error:
        raise Refused(f"An upload's name {error}.", "name") from None
    stored = store(f"teams/{member.team_id}/uploads", name, source, size)
    # The same file keeps its id, so that a launch repeated with its idempotency key has the same body.
    earlier = member.team.uploads.filter(path=name, sha256=stored.sha256).first()
    if earlier and default_storage.exists(earlier.key):
        default_storage.delete(stored.key)
        return earlier
    return Upload.objects.create(team=member.team, **stored.model_dump())


@transaction.atomic
def append_log(run_id: UUID | str, data: bytes, offset: int | None = None) -> int:
    """Returns the log's new size. With the `offset` at which `data` begins, sending it again changes nothing."""
    run = lock_open_run(run_id)
    if offset is not None:
        if offset > run.log_size:
            raise Conflict(f"The log holds {run.log_size} bytes, so nothing can be added at {offset}.", "offset")
        data = data[run.log_size - offset :]
    if data:
        # Never the same key twice: a write to S3 that was given up may still arrive, after the one that replaced it.
        key = default_storage.save(f"runs/{run.id}/log/{run.log_size:016d}-{uuid4().hex[:8]}", ContentFile(data))
        LogChunk.objects.create(run=run, offset=run.log_size, size=len(data), key=key)
        run.log_size += len(data)
        run.last_heard_at = timezone.now()
        run.save(update_fields=["log_size", "last_heard_at"])
    return run.log_size
