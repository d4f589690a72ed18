"""Fills an empty database and the storage from a backup that has been checked. It replaces nothing."""

from django.core.files import File
from django.core.files.storage import default_storage
from django.db import transaction

from console.backups.layout import Backup, Contents
from console.backups.tables import load_tables, own_tables, require_known_migrations
from console.services.errors import ServiceError
from console.services.folder import DataFolder
from runs.actions.status import end_in_queue
from runs.actions.storage import BLOCK_BYTES
from runs.evidence.bundle.layout import digest_blocks
from runs.models import Run
from runs.protocol.vocabulary import Status

MAY_HAVE_RUN = "It was queued in the backup from which this console was restored, and may have run since."


def restore_backup(backup: Backup, contents: Contents, folder: DataFolder, *, start_queued: bool) -> None:
    """The database comes last, in one transaction, so a restore that was cut short can be run again."""
    if own_tables():
        raise ServiceError(
            "The database already holds a console, and a restore never overwrites; "
            "name a new --data-dir, or an empty database in DATABASE_URL."
        )
    require_known_migrations(contents)
    for key, sha256 in backup.files():
        if default_storage.exists(key) and _stored_hash(key) != sha256:
            raise ServiceError(f"The storage holds another {key}, and a restore never overwrites; remove it first.")
    for key, _ in backup.files():
        if not default_storage.exists(key):
            _store(backup, key)
    with transaction.atomic():
        load_tables(backup, contents)
        if not start_queued:
            for run_id in Run.objects.filter(status=Status.QUEUED).values_list("id", flat=True):
                end_in_queue(run_id, Status.LOST, MAY_HAVE_RUN)
        folder.write("secret_key", backup.secret_key() + "\n")


def _stored_hash(key: str) -> str:
    with default_storage.open(key) as stored:
        return digest_blocks(iter(lambda: stored.read(BLOCK_BYTES), b"")).sha256


def _store(backup: Backup, key: str) -> None:
    with backup.file(key).open("rb") as file:
        try:
            saved = default_storage.save(key, File(file))
        except BaseException:
            default_storage.delete(key)
            raise
    if saved != key:
        default_storage.delete(saved)
        raise ServiceError(f"Something else wrote {key} to the storage during the restore; stop it, and try again.")
