"""Statements that every request or batch repeats. Postgres plans each once for a connection, and not at every use."""

from collections.abc import Mapping, Sequence
from typing import Any

from django.db import connection
from django.db.backends.postgresql.base import ServerBindingCursor


def run_prepared(statement: str, values: Sequence[object] | Mapping[str, object]) -> list[tuple[Any, ...]]:
    """Its rows, if it returns any.

    A plan is kept until its tables are next analysed, so do not search one that can grow a thousandfold meanwhile.
    Name the columns: after a migration `*` would have others, which Postgres refuses.
    """
    with connection.cursor() as cursor:
        session = connection.connection
        cursor.cursor = ServerBindingCursor(session)  # type: ignore[call-arg]
        # Only for now, or psycopg would count, and so keep, the text of Django's own statements with their values.
        session.prepare_threshold = 0
        try:
            cursor.execute(statement, values)  # type: ignore[arg-type]
        finally:
            session.prepare_threshold = None
        return cursor.cursor.fetchall() if cursor.cursor.pgresult.nfields else []
