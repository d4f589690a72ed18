"""django-storages' S3 backend, made to behave as the storage folder does, with a block at a time in memory."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from errno import EIO, ENOENT, ENOSPC
from typing import Any

import boto3
import botocore.session
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from django.core.files.base import ContentFile, File
from storages.backends.s3 import S3Storage
from urllib3.exceptions import HTTPError

from heldout.capture.log import MEBIBYTE
from runs.actions.storage import BLOCK_BYTES, Readable, StorageUnavailable

# S3's and Ceph's codes, then MinIO's. Trying again would not help.
_NO_ROOM = ("EntityTooLarge", "QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")

# S3 takes 10,000 parts, so a file may have 312 GiB. Without threads, one part at a time is in memory.
TRANSFER = TransferConfig(multipart_chunksize=32 * MEBIBYTE, use_threads=False, preferred_transfer_client="classic")
CONFIG = Config(
    connect_timeout=3,
    read_timeout=60,
    retries={"mode": "standard", "total_max_attempts": 3},
    max_pool_connections=32,
    # The mode `auto` asks the instance metadata address for its region.
    defaults_mode="legacy",
    ignore_configured_endpoint_urls=True,
    # Many compatible servers do not know Amazon's newer checksums.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
# A piece of a log is saved under its run's lock, for which the renewal of the lease waits.
QUICK_CONFIG = CONFIG.merge(Config(read_timeout=5, retries={"mode": "standard", "total_max_attempts": 2}))
# A server may say nothing while it joins gigabytes of parts. Asked again, it no longer knows the upload.
JOINING_SECONDS = 3600
NO_AWS_FILES = {
    "profile": (None, None, None, None),
    "config_file": (None, None, os.devnull, None),
    "credentials_file": (None, None, os.devnull, None),
}
BUFFER_BYTES = 256 * 1024


class Bucket(S3Storage):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, session_profile=None, security_token=None, transfer_config=TRANSFER)
        self._connecting = threading.Lock()
        self._resources: dict[Config, Any] = {}
        self._session: Any = None

    @property
    def connection(self) -> Any:
        return self._resource(CONFIG)

    def _resource(self, config: Config) -> Any:
        """Threads share its client, where the library would load a session for each."""
        with self._connecting:
            if config not in self._resources:
                self._session = self._session or self._create_session()
                self._resources[config] = self._session.resource(
                    "s3", region_name=self.region_name, endpoint_url=self.endpoint_url, config=config
                )
                events = self._resources[config].meta.client.meta.events
                events.register("before-call.s3.CompleteMultipartUpload", _wait_for_joining)
            return self._resources[config]

    def _create_session(self) -> Any:
        if not self.access_key:
            return boto3.Session()  # The settings allow this only with HELDOUT_S3_CREDENTIALS=aws.
        return boto3.Session(self.access_key, self.secret_key, botocore_session=botocore.session.Session(NO_AWS_FILES))

    def _open(self, name: str, mode: str = "rb") -> File:
        """The library's own file downloads the whole object before the first byte is read."""
        if mode != "rb":
            raise ValueError("A stored file is opened only to be read, as bytes.")
        with _as_os_errors():
            download = _Download(self.connection.meta.client, self.bucket_name, self._normalize_name(name))
        file = File(io.BufferedReader(download, BUFFER_BYTES), name)
        file.size = download.size
        return file

    def _save(self, name: str, content: File) -> str:
        with _as_os_errors():
            if not isinstance(content, ContentFile):
                return super()._save(name, io.BufferedReader(_Upload(content)))
            self._resource(QUICK_CONFIG).Object(self.bucket_name, self._normalize_name(name)).put(Body=content.read())
        return name

    def delete(self, name: str) -> None:
        with _as_os_errors():
            super().delete(name)

    def exists(self, name: str) -> bool:
        with _as_os_errors():
            return super().exists(name)

    def size(self, name: str) -> int:
        with _as_os_errors():
            return super().size(name)


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Raises S3's failures as the errors that callers know from a folder."""
    try:
        yield
    except ClientError as error:
        # A bucket that is gone is a fault of the storage, and says nothing of any one file.
        if (code := error.response.get("Error", {}).get("Code")) in ("NoSuchKey", "404"):
            raise FileNotFoundError(ENOENT, "The bucket has no such file") from None
        raise StorageUnavailable(ENOSPC if code in _NO_ROOM else EIO, str(error)) from None
    except (BotoCoreError, HTTPError) as error:
        raise StorageUnavailable(EIO, str(error)) from None


class _Download(io.RawIOBase):
    """One response serves all reads in order. A seek, or a broken connection, asks for the rest from there."""

    def __init__(self, client: Any, bucket: str, key: str) -> None:
        self._client, self._object = client, {"Bucket": bucket, "Key": key}
        self._position = self._body_position = 0
        self._body: Any = None
        with _as_os_errors():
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
            self._close_body()
            block = self._next(len(buffer))
        buffer[: len(block)] = block
        self._position = self._body_position = self._position + len(block)
        return len(block)

    def close(self) -> None:
        self._close_body()
        super().close()

    def _next(self, size: int) -> bytes:
        with _as_os_errors():
            if self._body is None or self._body_position != self._position:
                self._close_body()
                response = self._client.get_object(**self._object, Range=f"bytes={self._position}-")
                if response["ContentLength"] != self.size - self._position:
                    response["Body"].close()
                    raise StorageUnavailable(EIO, "The storage sent another part of a file than was asked for")
                self._body, self._body_position = response["Body"], self._position
            return self._body.read(min(size, BLOCK_BYTES))

    def _close_body(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None


class _Upload(io.RawIOBase):
    """To be buffered: boto3 takes a short read for the end of a file, and a request's body gives many."""

    def __init__(self, source: Readable) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        block = self._source.read(min(len(buffer), BLOCK_BYTES))
        buffer[: len(block)] = block
        return len(block)


def _wait_for_joining(context: dict[str, Any], **_: Any) -> None:
    context["read_timeout"] = JOINING_SECONDS
