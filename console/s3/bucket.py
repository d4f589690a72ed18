"""django-storages' S3 backend, made to behave as the storage folder does. Only a console with a bucket imports it."""

import io
import os
import threading
from typing import Any

import boto3
import botocore.session
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from django.core.files.base import ContentFile, File
from storages.backends.s3 import S3Storage

from console.s3.errors import as_os_errors
from console.s3.streams import Download, Upload
from heldout.capture.log import MEBIBYTE

# S3 takes 10,000 parts, so a file may have 312 GiB. Without threads, one part at a time is in memory.
TRANSFER = TransferConfig(multipart_chunksize=32 * MEBIBYTE, use_threads=False, preferred_transfer_client="classic")
PATIENT = Config(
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
HASTY = PATIENT.merge(Config(read_timeout=5, retries={"mode": "standard", "total_max_attempts": 2}))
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
        return self._resource(PATIENT)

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
        with as_os_errors():
            download = Download(self.connection.meta.client, self.bucket_name, self._normalize_name(name))
        file = File(io.BufferedReader(download, BUFFER_BYTES), name)
        file.size = download.size
        return file

    def _save(self, name: str, content: File) -> str:
        with as_os_errors():
            if not isinstance(content, ContentFile):
                return super()._save(name, io.BufferedReader(Upload(content)))
            self._resource(HASTY).Object(self.bucket_name, self._normalize_name(name)).put(Body=content.read())
        return name

    def delete(self, name: str) -> None:
        with as_os_errors():
            super().delete(name)

    def exists(self, name: str) -> bool:
        with as_os_errors():
            return super().exists(name)

    def size(self, name: str) -> int:
        with as_os_errors():
            return super().size(name)


def _wait_for_joining(context: dict[str, Any], **_: Any) -> None:
    context["read_timeout"] = JOINING_SECONDS
