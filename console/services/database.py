"""Loads Django and opens its database for a command. Nothing here reads settings before the folder is chosen."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import django
import psycopg
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import Error, OperationalError, connection
from django.db.migrations.executor import MigrationExecutor

from console.services.folder import Addresses, DataFolder, ServiceError, try_lock
from console.services.postgres import Postgres
from console.services.supervision import Interrupts, ServiceManager, end_leftovers, say
from runs.runtimes.processes import freeze_gc

_SCHEMA_LOCK = "hashtextextended('heldout: schema', 0)"


def load_django(folder: DataFolder) -> None:
    os.environ.update(HELDOUT_DATA_DIR=str(folder.path), DJANGO_SETTINGS_MODULE="console.settings")
    try:
        with freeze_gc():
            django.setup()
    except ImproperlyConfigured as error:
        raise ServiceError(str(error)) from None


def connect() -> None:
    try:
        connection.ensure_connection()
    except OperationalError as error:
        cause = str(error).splitlines()[0]
        raise ServiceError(f"Cannot reach the database ({cause}); check DATABASE_URL and that it is up.") from None


def is_migrated() -> bool:
    executor = MigrationExecutor(connection)
    return not executor.migration_plan(executor.loader.graph.leaf_nodes())


def migrate() -> None:
    connect()
    if not is_migrated():
        with _schema_lock("", "Waiting for a backup, a pruning or another migration to end before migrating."):
            call_command("migrate", interactive=False, verbosity=0)


@contextmanager
def _schema_lock(kind: str, waiting: str) -> Iterator[None]:
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT pg_try_advisory_lock{kind}({_SCHEMA_LOCK})")
        if not cursor.fetchone()[0]:
            say(waiting)
            cursor.execute(f"SELECT pg_advisory_lock{kind}({_SCHEMA_LOCK})")
    try:
        yield
    finally:
        # A connection that broke took its lock with it.
        with suppress(Error), connection.cursor() as cursor:
            cursor.execute(f"SELECT pg_advisory_unlock{kind}({_SCHEMA_LOCK})")


@contextmanager
def running_database(folder: DataFolder) -> Iterator[None]:
    """Starts the embedded Postgres for the length of a command, unless the database is someone else's to run."""
    with ExitStack() as cleanup:
        postgres = Postgres(folder)
        while not (Addresses.of(folder).database_url or postgres.is_ready()):
            folder.prepare()
            if lock := try_lock(folder.lock):
                cleanup.enter_context(lock)
                end_leftovers(folder)
                folder.ensure_secret_key()
                services = cleanup.enter_context(ServiceManager(folder))
                services.start(postgres)
                services.wait_until_ready()
            else:
                time.sleep(0.1)  # The holder is starting or stopping it.
        yield


def require_console(folder: DataFolder) -> None:
    """For commands that look after a console, and must not make a new one out of a mistyped folder."""
    if not (folder.secret_key() and (Addresses.of(folder).database_url or Postgres(folder).cluster.exists())):
        raise ServiceError(
            f"No console has its data in {folder.path}; name its folder with --data-dir, "
            "or set DATABASE_URL and HELDOUT_SECRET_KEY."
        )


@contextmanager
def opened_console(folder: DataFolder) -> Iterator[None]:
    """For commands that work on a console's data, whether or not it is running."""
    require_console(folder)
    with running_database(folder):
        load_django(folder)
        connect()
        # A migration could deadlock with a long reader of many tables, and Postgres may end either.
        with _schema_lock("_shared", "Waiting for the database's migrations."):
            yield


@contextmanager
def reporting_errors(work: str) -> Iterator[None]:
    # So that SIGTERM clears up as Ctrl-C does, and leaves no Postgres that the command started.
    Interrupts()
    try:
        yield
    except (OSError, Error, psycopg.Error) as error:
        cause = str(error).partition("\n")[0]
        raise ServiceError(f"The {work} failed ({cause}); put that right, and run it again.") from None
