"""What the commands share that work on a console's data, whether or not it is running."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from django.db import Error

from console.services.database import connect, load_django, require_console, running_database, steady_schema
from console.services.errors import ServiceError
from console.services.folder import DataFolder
from console.services.interrupts import Interrupts


@contextmanager
def opened_console(folder: DataFolder) -> Iterator[None]:
    require_console(folder)
    with running_database(folder):
        load_django(folder)
        connect()
        with steady_schema():
            yield


@contextmanager
def explained(work: str) -> Iterator[None]:
    # So that SIGTERM clears up as Ctrl-C does, and leaves no Postgres that the command started.
    Interrupts()
    try:
        yield
    except (OSError, Error, psycopg.Error) as error:
        cause = str(error).partition("\n")[0]
        raise ServiceError(f"The {work} failed ({cause}); put that right, and run it again.") from None
