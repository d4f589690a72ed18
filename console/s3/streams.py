"""Files to and from S3, of which only a block at a time is in memory."""

import io
from errno import EIO
from typing import Any

from console.s3.errors import as_os_errors
from runs.actions.storage import BLOCK_BYTES, Readable, StorageUnavailable


class Download(io.RawIOBase):
    """One response serves all reads in order. A seek, or a broken connection, asks for the rest from there."""

    def __init__(self, client: Any, bucket: str, key: str) -> None:
        self._client, self._object = client, {"Bucket": bucket, "Key": key}
        self._position = self._body_position = 0
        self._body: Any = None
        with as_os_errors():
            response = client.get_object(**self._object)
        self._body = response["Body"]
        self.size: int = response["ContentLength"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if self._position >= self.size:
            return 0
        try:
            block = self._next(len(buffer))
        except StorageUnavailable:
            # Servers hang up on a reader that pauses, as one that feeds a slow browser does.
            self._hang_up()
            block = self._next(len(buffer))
        buffer[: len(block)] = block
        self._position = self._body_position = self._position + len(block)
        return len(block)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _next(self, size: int) -> bytes:
        with as_os_errors():
            if self._body is None or self._body_position != self._position:
                self._hang_up()
                response = self._client.get_object(**self._object, Range=f"bytes={self._position}-")
                if response["ContentLength"] != self.size - self._position:
                    response["Body"].close()
                    raise StorageUnavailable(EIO, "The storage sent another part of a file than was asked for")
                self._body, self._body_position = response["Body"], self._position
            return self._body.read(min(size, BLOCK_BYTES))

    def _hang_up(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None


class Upload(io.RawIOBase):
    """To be buffered: boto3 takes a short read for the end of a file, and a request's body gives many."""

    def __init__(self, source: Readable) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        block = self._source.read(min(len(buffer), BLOCK_BYTES))
        buffer[: len(block)] = block
        return len(block)
