"""Takes and restores backups: one snapshot of the database, and exactly the files that it names.

Rows travel in COPY's text format, and migrations make the schema. Unlike `pg_dump`, that needs no program of the
server's version, and restores to any Postgres that Heldout runs on.
"""

import gzip
import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.apps import apps
from django.conf import settings
from django.core.files import File
from django.core.files.storage import default_storage
from django.db import connection, transaction
from django.db.migrations import Migration
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone
from psycopg.sql import SQL, Composed, Identifier

from console.backups.layout import FILES, TABLES, Backup, Contents
from console.services.folder import DataFolder, ServiceError
from console.services.storage import require_own_storage
from runs.actions.status import end_in_queue
from runs.actions.storage import BLOCK_BYTES
from runs.evidence.bundle.layout import digest_blocks
from runs.models import LogChunk, Run
from runs.models.files import Stored
from runs.protocol.vocabulary import UNFINISHED, Status

# The client would buffer all of a COPY that the server takes more slowly than it is read.
BATCH_BYTES = 8 * 1024 * 1024
# Postgres computes a generated column again, and COPY refuses to name one.
_COLUMNS = """
    SELECT attname FROM pg_attribute
    WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
"""

MAY_HAVE_RUN = "It was queued in the backup from which this console was restored, and may have run since."

MAX_SNAPSHOTS = 10


def take_backup(target: Path) -> Contents:
    """The console may be running. The backup gets the target's name only once it is complete."""
    if target.exists():
        raise ServiceError(f"{target} exists already, and a backup never overwrites; name a new folder.")
    if not _own_tables():
        raise ServiceError("The database holds no console, so there is nothing to back up; check DATABASE_URL.")
    # Run from cron without the console's variables, it would otherwise keep no file, or a key that opens nothing.
    require_own_storage()
    backup = Backup(target.with_name(f"{target.name}.partial"))
    try:
        backup.path.mkdir(mode=0o700, parents=True)
    except FileExistsError:
        raise ServiceError(
            f"{backup.path} belongs to a backup that is running or was killed; remove it first."
        ) from None
    try:
        contents = _copy_snapshot(backup)
        backup.seal(contents, settings.SECRET_KEY)
        backup.path.rename(target)
    finally:
        shutil.rmtree(backup.path, ignore_errors=True)
    return contents


def _copy_snapshot(backup: Backup) -> Contents:
    """A stored file never changes, but a job that replaces an output deletes one, just after the row that named it.

    So a file that is gone calls for a later snapshot. If that one names it too, the storage has lost it.
    """
    gone: set[str] = set()
    for _ in range(MAX_SNAPSHOTS):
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
        f"Files were replaced faster than they could be copied, {MAX_SNAPSHOTS} times over; try again later."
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
    tables = _own_tables()
    for model in apps.get_models():
        if issubclass(model, (Stored, LogChunk)) and model._meta.db_table in tables:
            yield from model._default_manager.values_list("key", flat=True).iterator()


def restore_backup(backup: Backup, contents: Contents, folder: DataFolder, *, start_queued: bool) -> None:
    """The database comes last, in one transaction, so a restore that was cut short can be run again."""
    if _own_tables():
        raise ServiceError(
            "The database already holds a console, and a restore never overwrites; "
            "name a new --data-dir, or an empty database in DATABASE_URL."
        )
    _require_known_migrations(contents)
    for key, sha256 in backup.files():
        if default_storage.exists(key) and _stored_hash(key) != sha256:
            raise ServiceError(f"The storage holds another {key}, and a restore never overwrites; remove it first.")
    for key, _ in backup.files():
        if not default_storage.exists(key):
            _store(backup, key)
    with transaction.atomic():
        _load_tables(backup, contents)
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


def _own_tables() -> list[str]:
    """By name and not by model: just after an upgrade, the code may be ahead of the database."""
    prefixes = ("django_", *(f"{app.label}_" for app in apps.get_app_configs()))
    names = connection.introspection.table_names()
    return [name for name in names if name.startswith(prefixes) and name != "django_migrations"]


def dump_tables(backup: Backup) -> dict[str, list[str]]:
    (backup.path / TABLES).mkdir()
    tables = {}
    with connection.cursor() as cursor:
        for table in _own_tables():
            cursor.execute(_COLUMNS, [table])
            tables[table] = [name for (name,) in cursor.fetchall()]
            with (
                gzip.open(backup.table(table), "wb", compresslevel=1) as packed,
                io.BufferedWriter(packed, BATCH_BYTES) as file,
                cursor.copy(_copy(table, tables[table], "TO STDOUT")) as copy,
            ):
                for row in copy:
                    file.write(row)
    return tables


def _require_known_migrations(contents: Contents) -> None:
    known = MigrationExecutor(connection).loader.graph.nodes
    if unknown := [".".join(migration) for migration in contents.migrations if migration not in known]:
        raise ServiceError(f"The backup was made by a later version of Heldout ({unknown[0]}); restore it with that.")


def _load_tables(backup: Backup, contents: Contents) -> None:
    """Call inside a transaction, at whose end the foreign keys are checked. The schema is the backup's own."""
    executor = MigrationExecutor(connection)
    executor.migrate(contents.migrations, plan=_forwards(executor, contents.migrations))
    with connection.cursor() as cursor:
        # A migration that adds a foreign key leaves it immediate for the rest of the transaction.
        cursor.execute("SET CONSTRAINTS ALL DEFERRED")
        for table, columns in contents.tables.items():
            with gzip.open(backup.table(table)) as file:
                while rows := file.readlines(BATCH_BYTES):
                    with cursor.copy(_copy(table, columns, "FROM STDIN")) as copy:
                        copy.write(b"".join(rows))
            for sequence in connection.introspection.get_sequences(cursor, table):
                advance = SQL("SELECT setval(%s, max({})) FROM {}").format(
                    Identifier(sequence["column"]), Identifier(table)
                )
                cursor.execute(advance.as_string(), [sequence["name"]])
            cursor.execute(SQL("ANALYZE {}").format(Identifier(table)).as_string())


def _forwards(executor: MigrationExecutor, migrations: list[tuple[str, str]]) -> list[tuple[Migration, bool]]:
    """Given an app's early migration as a target, Django would plan to undo its later ones."""
    everything = executor.migration_plan(executor.loader.graph.leaf_nodes())
    return [step for step in everything if (step[0].app_label, step[0].name) in migrations]


def _copy(table: str, columns: list[str], direction: str) -> Composed:
    names = SQL(", ").join(map(Identifier, columns))
    return SQL("COPY {} ({}) {}").format(Identifier(table), names, SQL(direction))
