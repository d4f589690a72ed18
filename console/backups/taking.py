"""Backs up a console that may be running: one snapshot of the database, and exactly the files that it names."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.apps import apps
from django.conf import settings
from django.core.files.storage import default_storage
from django.db import connection, transaction
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from console.backups.layout import FILES, Backup, Contents
from console.backups.tables import dump_tables, own_tables
from console.services.errors import ServiceError
from console.services.storage import require_own_storage
from runs.actions.storage import BLOCK_BYTES
from runs.models import LogChunk, Run
from runs.models.files import Stored
from runs.protocol.vocabulary import UNFINISHED

SNAPSHOTS = 10


def take_backup(target: Path) -> Contents:
    """It is made aside and then renamed, so that whatever has the target's name is whole."""
    if target.exists():
        raise ServiceError(f"{target} exists already, and a backup never overwrites; name a new folder.")
    if not own_tables():
        raise ServiceError("The database holds no console, so there is nothing to back up; check DATABASE_URL.")
    # Run from cron without the console's variables, it would otherwise keep no file, or a key that opens nothing.
    require_own_storage()
    backup = Backup(target.with_name(f"{target.name}.partial"))
    try:
        backup.path.mkdir(mode=0o700, parents=True)
    except FileExistsError:
        raise ServiceError(f"{backup.path} is of a backup that is running or was killed; remove it first.") from None
    try:
        contents = _copy_one_moment(backup)
        backup.seal(contents, settings.SECRET_KEY)
        backup.path.rename(target)
    finally:
        shutil.rmtree(backup.path, ignore_errors=True)
    return contents


def _copy_one_moment(backup: Backup) -> Contents:
    """A stored file never changes, but a job that replaces an output deletes one, just after the row that named it.

    So a file that is gone calls for a later snapshot. If that one names it too, the storage has lost it.
    """
    gone: set[str] = set()
    for _ in range(SNAPSHOTS):
        with _snapshot():
            taken_at, earlier, gone = timezone.now(), gone, _copy_files(backup)
            if gone <= earlier:
                return Contents(
                    taken_at=taken_at,
                    migrations=list(MigrationRecorder(connection).applied_migrations()),
                    tables=dump_tables(backup),
                    runs=Run.objects.count(),
                    unfinished_runs=Run.objects.filter(status__in=UNFINISHED).count(),
                    missing=sorted(gone),
                )
    raise ServiceError(
        f"Files were replaced faster than they could be copied, {SNAPSHOTS} times over; try again later."
    )


@contextmanager
def _snapshot() -> Iterator[None]:
    with transaction.atomic(durable=True), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0; SET LOCAL statement_timeout = 0")
        yield


def _copy_files(backup: Backup) -> set[str]:
    """Returns the keys that are gone. What was copied for an earlier snapshot is used again, or dropped."""
    earlier = Backup(backup.path / "earlier")
    earlier.path.mkdir()
    if (backup.path / FILES).exists():
        (backup.path / FILES).rename(earlier.path / FILES)
    gone = set()
    for key in _keys():
        backup.file(key).parent.mkdir(parents=True, exist_ok=True)
        if earlier.file(key).exists():
            earlier.file(key).rename(backup.file(key))
        elif not _fetch(key, backup.file(key)):
            gone.add(key)
    shutil.rmtree(earlier.path)
    return gone


def _fetch(key: str, target: Path) -> bool:
    try:
        with default_storage.open(key) as stored, target.open("wb") as copy:
            shutil.copyfileobj(stored, copy, BLOCK_BYTES)
    except Exception:
        # Each kind of storage has its own error for a file that is deleted while it is read.
        if default_storage.exists(key):
            raise
        target.unlink(missing_ok=True)
        return False
    return True


def _keys() -> Iterator[str]:
    tables = own_tables()
    for model in apps.get_models():
        if issubclass(model, (Stored, LogChunk)) and model._meta.db_table in tables:
            yield from model._default_manager.values_list("key", flat=True).iterator()
