"""The storage of a console without a bucket."""

import os
from itertools import takewhile
from pathlib import Path

from django.core.files import File
from django.core.files.storage import FileSystemStorage


class StorageFolder(FileSystemStorage):
    """A file is on the disk before a row names it, since the worker then deletes its own copy."""

    def _save(self, name: str, content: File) -> str:
        new_folders = list(takewhile(lambda folder: not folder.exists(), Path(self.path(name)).parents))
        try:
            name = super()._save(name, content)  # type: ignore[misc]
        except OSError:
            # On a full disk, each retry would leave another piece.
            self.delete(name)
            raise
        file = Path(self.path(name))
        for path in (file, *(each.parent for each in (file, *new_folders))):
            _flush(path)
        return name


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
