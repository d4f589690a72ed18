"""`manage.py`: Django's commands, with the embedded Postgres running for those that need it."""

import contextlib
import os

from django.core.management import execute_from_command_line

from console.services.database import running_database
from console.services.folder import DataFolder, ServiceError

NEED_DATABASE = {
    *("changepassword", "clearsessions", "createsuperuser", "dbshell", "dumpdata", "flush", "inspectdb", "loaddata"),
    *("migrate", "remove_stale_contenttypes", "runserver", "shell", "showmigrations", "sqlflush", "sqlmigrate"),
}


def manage(argv: list[str]) -> str | None:
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "console.settings")
    needs_database = NEED_DATABASE.intersection(argv[1:2])
    try:
        with running_database(DataFolder.locate()) if needs_database else contextlib.nullcontext():
            execute_from_command_line(argv)
    except ServiceError as error:
        return str(error)
    return None
