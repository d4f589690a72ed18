"""Rows travel in COPY's text format, and migrations make the schema.

Unlike `pg_dump`, that needs no program of the server's version, and restores to any Postgres that Heldout runs on.
"""

import gzip
import io

from django.apps import apps
from django.db import connection
from django.db.migrations import Migration
from django.db.migrations.executor import MigrationExecutor
from psycopg.sql import SQL, Composed, Identifier

from console.backups.layout import TABLES, Backup, Contents
from console.services.errors import ServiceError

# The client would buffer all of a COPY that the server takes more slowly than it is read.
BATCH_BYTES = 8 * 1024 * 1024
# Postgres computes a generated column again, and COPY refuses to name one.
_COLUMNS = """
    SELECT attname FROM pg_attribute
    WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
"""


def own_tables() -> list[str]:
    """By name and not by model: just after an upgrade, the code may be ahead of the database."""
    prefixes = ("django_", *(f"{app.label}_" for app in apps.get_app_configs()))
    names = connection.introspection.table_names()
    return [name for name in names if name.startswith(prefixes) and name != "django_migrations"]


def dump_tables(backup: Backup) -> dict[str, list[str]]:
    (backup.path / TABLES).mkdir()
    tables = {}
    with connection.cursor() as cursor:
        for table in own_tables():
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


def require_known_migrations(contents: Contents) -> None:
    known = MigrationExecutor(connection).loader.graph.nodes
    if unknown := [".".join(migration) for migration in contents.migrations if migration not in known]:
        raise ServiceError(f"The backup was made by a later version of Heldout ({unknown[0]}); restore it with that.")


def load_tables(backup: Backup, contents: Contents) -> None:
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
