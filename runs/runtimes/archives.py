"""Unpacks a zip or tar. Nothing lands outside the folder, and no link points outside it."""

import lzma
import os
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Literal, NamedTuple

from heldout.capture.log import MEBIBYTE
from runs.runtimes.folder import JobError

MAX_ENTRIES = 200_000
MAX_LINK_BYTES = 4096
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)


class _Entry(NamedTuple):
    name: str
    kind: Literal["folder", "file", "link", "copy"]
    executable: bool = False
    content: Callable[[], IO[bytes] | None] = lambda: None
    target: str = ""


def unpack(archive: Path, root: Path, limit_mb: int, what: str = "code", only: re.Pattern[str] | None = None) -> None:
    """With `only`, just the plain files whose paths match it."""
    try:
        entries = _entries(archive, what)
        wanted = (each for each in entries if only is None or (each.kind == "file" and only.fullmatch(each.name)))
        _Unpacker(root.resolve(), limit_mb, f"{what} archive").unpack(wanted)
    except _DAMAGE as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise JobError(f"The {what} archive could not be unpacked: {cause.rstrip('.')}.") from None


def path_inside(root: Path, name: str, what: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise JobError(f"{what} holds {name[:200]!r}, which is outside the run's folder.")
    return root / path


class _Unpacker:
    def __init__(self, root: Path, limit_mb: int, what: str) -> None:
        self._root = root
        self._what = what
        self._limit_mb = limit_mb
        self._room = limit_mb * MEBIBYTE

    def unpack(self, entries: Iterator[_Entry]) -> None:
        links = []
        for count, entry in enumerate(entries, 1):
            if count > MAX_ENTRIES:
                raise JobError(f"The {self._what} holds more than {MAX_ENTRIES:,} entries. Pass data as an input.")
            path = self._path(entry.name)
            (path if entry.kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
            if entry.kind == "link":
                links.append((path, entry))
            elif entry.kind != "folder":
                self._write(path, entry)
        # Links come last, so that nothing is written through one. They are judged together, as one can lead to another.
        for path, entry in links:
            path.symlink_to(entry.target)
        for path, entry in links:
            if not Path(os.path.realpath(path)).is_relative_to(self._root):
                raise JobError(f"The {self._what} holds the link {entry.name[:200]!r}, which leaves the run's folder.")

    def _path(self, name: str) -> Path:
        return path_inside(self._root, name, f"The {self._what}")

    def _write(self, path: Path, entry: _Entry) -> None:
        source = self._path(entry.target).open("rb") if entry.kind == "copy" else entry.content()
        if source is None:
            return
        path.unlink(missing_ok=True)
        with source, path.open("wb") as file:
            while chunk := source.read(MEBIBYTE):
                self._room -= len(chunk)
                if self._room < 0:
                    raise JobError(f"Unpacked, the {self._what} is larger than the disk quota of {self._limit_mb} MiB.")
                file.write(chunk)
        path.chmod(0o755 if entry.executable else 0o644)


def _entries(archive: Path, what: str) -> Iterator[_Entry]:
    # A tar that ends with a zip also passes for a zip, so tar is tried first.
    if tarfile.is_tarfile(archive):
        return _tar_entries(archive)
    if zipfile.is_zipfile(archive):
        return _zip_entries(archive)
    raise JobError(f"The {what} is not a zip or tar archive, or it is cut short.")


def _tar_entries(archive: Path) -> Iterator[_Entry]:
    with tarfile.open(archive) as tar:
        for member in tar:
            executable = bool(member.mode & stat.S_IXUSR)
            if member.isdir():
                yield _Entry(member.name, "folder")
            elif member.issym() or member.islnk():
                yield _Entry(member.name, "link" if member.issym() else "copy", executable, target=member.linkname)
            elif member.isfile():
                yield _Entry(member.name, "file", executable, partial(tar.extractfile, member))


def _zip_entries(archive: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            # Windows PowerShell writes backslashes.
            name, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
            if name.endswith("/"):
                yield _Entry(name, "folder")
            elif stat.S_ISLNK(mode):
                with zipped.open(member) as file:
                    yield _Entry(name, "link", target=os.fsdecode(file.read(MAX_LINK_BYTES)))
            else:
                yield _Entry(name, "file", bool(mode & stat.S_IXUSR), partial(zipped.open, member))
