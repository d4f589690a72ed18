from datetime import UTC, datetime
from typing import Any

from django.apps import AppConfig
from django.db.backends.signals import connection_created
from psycopg.abc import Buffer
from psycopg.adapt import Loader


class ConsoleConfig(AppConfig):
    name = "console"

    def ready(self) -> None:
        connection_created.connect(_read_times_quickly)


class _UtcTime(Loader):
    """Django's own loader parses a time in Python, which took an eighth of the time of a list of runs."""

    # Django replaces a loader whose zone is not the connection's.
    timezone = UTC

    def load(self, data: Buffer) -> datetime:
        return datetime.fromisoformat(str(data, "ascii")).astimezone(UTC)


def _read_times_quickly(connection: Any, **details: object) -> None:
    connection.connection.adapters.register_loader("timestamptz", _UtcTime)
