"""Django and its database, for a command. Nothing here loads the settings before the folder is chosen."""

import contextlib
import os
import time
from collections.abc import Iterator

import django
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import OperationalError, connection
from django.db.migrations.executor import MigrationExecutor

from console.services.addresses import Addresses
from console.services.errors import ServiceError
from console.services.folder import DataFolder
from console.services.keeper import Keeper
from console.services.leftovers import end_leftovers
from console.services.locks import try_lock
from console.services.postgres import Postgres
from runs.runtimes.loading import loading_for_good


def load_django(folder: DataFolder) -> None:
    os.environ.update(HELDOUT_DATA_DIR=str(folder.path), DJANGO_SETTINGS_MODULE="console.settings")
    try:
        with loading_for_good():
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
        call_command("migrate", interactive=False, verbosity=0)


@contextlib.contextmanager
def running_database(folder: DataFolder) -> Iterator[None]:
    """Starts the embedded Postgres for the length of a command, unless the database is someone else's to run."""
    with contextlib.ExitStack() as cleanup:
        postgres = Postgres(folder)
        while not (Addresses.of(folder).database_url or postgres.is_ready()):
            folder.prepare()
            if lock := try_lock(folder.lock):
                cleanup.enter_context(lock)
                end_leftovers(folder)
                folder.ensure_secret_key()
                keeper = cleanup.enter_context(Keeper(folder))
                keeper.start(postgres)
                keeper.wait_until_ready()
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
