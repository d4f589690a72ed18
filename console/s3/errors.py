"""S3's failures, as the errors that callers know from a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from errno import EIO, ENOENT, ENOSPC

from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from runs.actions.storage import StorageUnavailable

# S3's and Ceph's codes, then MinIO's. Trying again would not help.
_NO_ROOM = ("EntityTooLarge", "QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")


@contextmanager
def as_os_errors() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        # A bucket that is gone is a fault of the storage, and says nothing of any one file.
        if (code := error.response.get("Error", {}).get("Code")) in ("NoSuchKey", "404"):
            raise FileNotFoundError(ENOENT, "The bucket has no such file") from None
        raise StorageUnavailable(ENOSPC if code in _NO_ROOM else EIO, str(error)) from None
    except (BotoCoreError, HTTPError) as error:
        raise StorageUnavailable(EIO, str(error)) from None
