"""Bodies that are not parsed as a whole. Each is judged by its declared length before a byte of it is read."""

from rest_framework.request import Request

from teams.refusals import Refused, TooLarge

MEBIBYTE = 1024 * 1024
MAX_FILE_MIB = 64 * 1024


class LengthRequired(Refused):
    status = 411


class RawBody:
    def __init__(self, request: Request, what: str, limit_mib: int) -> None:
        # Django would read a chunked body as an empty one.
        if "Transfer-Encoding" in request.headers:
            raise LengthRequired("Send the body with a Content-Length, not in chunks.", "Content-Length")
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise Refused("Send the body as it is, not compressed.", "Content-Encoding")
        if request.content_type.startswith("multipart/"):
            raise Refused("Send the bytes themselves as the body (curl --data-binary @FILE), not a form.")
        length = request.headers.get("Content-Length") or "0"
        self._stream = request.stream
        self._left = int(length) if length.isdecimal() else 0
        self.size = self._left
        if self._left > limit_mib * MEBIBYTE:
            raise TooLarge(f"{what} is limited to {limit_mib:,} MiB, and this one is {self._left:,} bytes.")

    def read(self, size: int) -> bytes:
        if not self._left:
            return b""
        try:
            block = self._stream.read(min(size, self._left))
        except OSError:
            block = b""
        if not block:
            raise Refused(f"The body ended {self._left:,} bytes short of its Content-Length, so nothing was stored.")
        self._left -= len(block)
        return block

    def whole(self) -> bytes:
        return b"".join(iter(lambda: self.read(MEBIBYTE), b""))
