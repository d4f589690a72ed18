"""What an output's bytes show as they stream into storage. They are never changed."""

import hashlib
import re
import struct

from runs.actions.storage import BLOCK_BYTES, Readable
from runs.models import Output
from runs.runtimes.masking import Masker

# A zip's directory ends with a record that lies within this distance of the end.
_ZIP_TAIL_BYTES = 22 + 65_535
_TENSOR_END = re.compile(rb'"data_offsets"\s*:\s*\[\s*\d+\s*,\s*(\d{1,20})')


class Contents:
    """Read through it, and then ask. `stored` is the version that the file will replace."""

    def __init__(self, source: Readable, masker: Masker, stored: Output | None = None) -> None:
        self.holds_secret = False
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
        self.holds_secret = self.holds_secret or self._masker.found_in(window)
        self._tail = window[-max(self._masker.longest, _ZIP_TAIL_BYTES) :]
        return block

    def extends(self, stored: Output) -> bool:
        """Whether the file has only been added to, as a log is."""
        return self._start.hexdigest() == stored.sha256

    def is_complete(self, path: str) -> bool | None:
        """For the formats that checkpoints are made of. `torch.save` and NumPy's `savez` write zips."""
        if self._head.startswith(b"PK\x03\x04"):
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
