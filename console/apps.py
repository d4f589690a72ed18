from datetime import UTC
from typing import Any, cast

from django.apps import AppConfig
from django.db.backends.signals import connection_created
from psycopg import adapters
from psycopg.abc import AdaptContext
from psycopg.adapt import Loader


class ConsoleConfig(AppConfig):
    name = "console"

    def ready(self) -> None:
        from axes.signals import user_locked_out

        from console.lockout import record_lock_out

        connection_created.connect(_read_times_quickly)
        user_locked_out.connect(record_lock_out)


class _UtcTime(Loader):
    """Stands for psycopg's compiled loader, which gives the connection's zone. Django's own parses a time in Python."""

    # Django replaces a loader that does not say this.
    timezone = UTC

    def __new__(cls, oid: int, context: AdaptContext | None = None) -> Any:
        return cast(type[Loader], adapters.get_loader(oid, cls.format))(oid, context)


def _read_times_quickly(connection: Any, **details: object) -> None:
    connection.connection.adapters.register_loader("timestamptz", _UtcTime)
