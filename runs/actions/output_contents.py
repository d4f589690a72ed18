"""Inspects an output as it streams into storage: whether it holds a secret, and whether it is complete."""

import bz2
import gzip
import hashlib
import lzma
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from django.core.files.storage import default_storage

from runs.actions.storage import BLOCK_BYTES, Readable, StorageUnavailable
from runs.models import Output
from runs.runtimes.masking import Masker

# A zip's directory ends with a record that lies within this distance of the end.
_ZIP_TAIL_BYTES = 22 + 65_535
_ZIP = b"PK\x03\x04"
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
# An archive is searched up to this many times its own size, so that a bomb costs little.
_MOST_EXPANSION = 100
_TENSOR_END = re.compile(rb'"data_offsets"\s*:\s*\[\s*\d+\s*,\s*(\d{1,20})')


class Contents:
    """Wraps a stream. Its answers hold once it is read to the end. `stored` is the version that it will replace."""

    def __init__(self, source: Readable, masker: Masker, stored: Output | None = None) -> None:
        self._found = False
        self._source, self._masker, self._stored = source, masker, stored
        self._size = 0
        self._head = self._tail = b""
        self._start = hashlib.sha256()

    def read(self, size: int, /) -> bytes:
        block = self._source.read(size)
        if self._stored:
            self._start.update(block[: max(self._stored.size - self._size, 0)])
        self._head += block[: BLOCK_BYTES - len(self._head)]
        self._size += len(block)
        # A secret may lie across two blocks.
        window = self._tail + block
        self._found = self._found or self._masker.found_in(window)
        self._tail = window[-max(self._masker.longest, _ZIP_TAIL_BYTES) :]
        return block

    def holds_secret(self, key: str) -> bool:
        """A compressed file is read again from the storage, to look inside."""
        if self._found or not (self._masker.longest and self._head.startswith((_ZIP, *_COMPRESSED))):
            return self._found
        inside, most = Contents(_Unpacked(key, self._head), self._masker), _MOST_EXPANSION * self._size + BLOCK_BYTES
        while inside.read(BLOCK_BYTES) and not inside._found and inside._size < most:
            pass
        return inside._found

    def extends(self, stored: Output) -> bool:
        """Whether the file has only been added to, as a log is."""
        return self._start.hexdigest() == stored.sha256

    def is_complete(self, path: str) -> bool | None:
        """For the formats that checkpoints are made of. `torch.save` and NumPy's `savez` write zips."""
        if self._head.startswith(_ZIP):
            return b"PK\x05\x06" in self._tail
        if path.endswith(".json") and self._head.lstrip().startswith((b"{", b"[")):
            # An indented bracket closes only a part.
            return self._tail.rstrip().endswith((b"}", b"]")) and not re.search(rb"\n +[]}]\s*\Z", self._tail[-200:])
        if path.endswith(".safetensors") and self._head[8:9] == b"{":
            header = 8 + struct.unpack("<Q", self._head[:8])[0]
            data = max(map(int, _TENSOR_END.findall(self._head[:header])), default=0)
            # The full size proves nothing, since a writer may set it first.
            return False if self._size < header + data else None
        return None


class _Unpacked:
    """The compressed parts of a stored file, as far as they can be read."""

    def __init__(self, key: str, head: bytes) -> None:
        self._blocks = self._unpack(key, head)

    def read(self, size: int, /) -> bytes:
        try:
            return next(self._blocks, b"")
        except StorageUnavailable:
            raise
        except _DAMAGE:
            return b""

    def _unpack(self, key: str, head: bytes) -> Iterator[bytes]:
        with default_storage.open(key) as stored:
            if head.startswith(_ZIP):
                archive = zipfile.ZipFile(stored)
                parts = (archive.open(each) for each in archive.infolist() if each.compress_type != zipfile.ZIP_STORED)
            else:
                parts = (unpack(stored) for magic, unpack in _COMPRESSED.items() if head.startswith(magic))
            for part in parts:
                while block := part.read(BLOCK_BYTES):
                    yield block
