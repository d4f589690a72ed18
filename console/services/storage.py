"""Makes sure that a console and its workers use one storage. Import it once Django is loaded.

A worker with a storage of its own would report outputs as stored that nobody else can read.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage

from console.services.folder import DataFolder, ServiceError
from runs.models import LogChunk, Output, Upload
from teams.keys import derived_key

# Names the bucket of the last start. Empty or absent, it means the storage folder.
BUCKET_FILE = "bucket"
MARK = "console-"


def mark_storage(folder: DataFolder) -> None:
    """For the console: leaves the empty file by which its workers know its storage."""
    earlier = folder.read(BUCKET_FILE) or ""
    with _reporting_storage_errors():
        if earlier != settings.S3_BUCKET and (key := _missing_file()):
            raise ServiceError(
                f"This console's files are in {_place(earlier)}, and {_place(settings.S3_BUCKET)} lacks {key}; "
                "copy them all there first, or set HELDOUT_S3_BUCKET as it was."
            )
        if not _is_marked():
            default_storage.save(_mark(), ContentFile(b""))
    if earlier != settings.S3_BUCKET:
        folder.write(BUCKET_FILE, settings.S3_BUCKET)
    if settings.S3_BUCKET:
        (settings.MEDIA_ROOT / _mark()).unlink(missing_ok=True)


def check_storage() -> None:
    with _reporting_storage_errors():
        if not _is_marked():
            raise ServiceError(
                f"The console does not keep its files in {_place(settings.S3_BUCKET)}, or has another secret key; "
                "start `heldout up` first, and give this worker its HELDOUT_SECRET_KEY, and its HELDOUT_S3 settings "
                "or its storage folder."
            )


def require_own_storage() -> None:
    """Unlike a worker's check, it passes a storage that has no mark yet, as after a restore, if nothing is amiss."""
    with _reporting_storage_errors():
        if _is_marked():
            return
        place = _place(settings.S3_BUCKET)
        if any(name.startswith(MARK) for name in default_storage.listdir("")[1]):
            raise ServiceError(f"The console in {place} has another secret key; set HELDOUT_SECRET_KEY as it does.")
        require_newest_files()


def require_newest_files() -> None:
    if key := _missing_file():
        raise ServiceError(
            f"The database names {key}, which {_place(settings.S3_BUCKET)} lacks; "
            "mount the console's storage, or set its HELDOUT_S3 settings."
        )


def _mark() -> str:
    return f"{MARK}{derived_key('storage mark').hex()[:16]}"


def _is_marked() -> bool:
    """By opening it, since only then does S3 say why it refuses."""
    try:
        default_storage.open(_mark()).close()
    except FileNotFoundError:
        return False
    return True


def _missing_file() -> str | None:
    newest = (Output.objects.last(), LogChunk.objects.last(), Upload.objects.order_by("created_at").last())
    return next((row.key for row in newest if row and not default_storage.exists(row.key)), None)


def _place(bucket: str) -> str:
    return f"the bucket {bucket}" if bucket else str(settings.MEDIA_ROOT)


@contextmanager
def _reporting_storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "the HELDOUT_S3 settings and that the server is up" if settings.S3_BUCKET else "its permissions"
        cause = str(error.strerror or error).rstrip(".")
        raise ServiceError(f"Cannot use {_place(settings.S3_BUCKET)} ({cause}); check {advice}.") from None
