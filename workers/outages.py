import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.db import InterfaceError, OperationalError, connection
from django.db.backends.signals import connection_created

# MERGED pacing.py: Repeating work that has to outlive outages of the database.
OUTAGES = (OperationalError, InterfaceError)
REPEAT_COMPLAINT_SECONDS = 60
logger = logging.getLogger(__name__)


def beat_seconds(longest: float) -> float:
    """Several beats fit in one lease, so that missing a few costs nothing."""
    return min(longest, settings.LEASE_SECONDS / 6)


class Chore:
    """A piece of work whose failure is logged, without flooding the log, and otherwise left for the next try."""

    def __init__(self, what: str, work: Callable[[], object]) -> None:
        self._what = what
        self._work = work
        self._quiet_until = 0.0

    def attempt(self) -> bool:
        try:
            self._work()
        except Exception as error:
            connection.close()
            self._complain(error)
            return False
        return True

    def repeat(self, seconds: float, until: threading.Event) -> threading.Thread:
        thread = threading.Thread(target=self._repeat, args=[seconds, until], name=self._what, daemon=True)
        thread.start()
        return thread

    def _repeat(self, seconds: float, until: threading.Event) -> None:
        while not until.is_set():
            self.attempt()
            until.wait(seconds)
        connection.close()

    def _complain(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + REPEAT_COMPLAINT_SECONDS
            cause = str(error).partition("\n")[0]
            logger.warning("Could not %s; trying again: %s", self._what, cause, exc_info=not isinstance(error, OUTAGES))


# MERGED connections.py: Has Postgres take back the locks of a process that has frozen, or of a host that has vanished.
# By default the server would notice a vanished host after two hours.
_KEEPALIVES = "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"


def guard_connections(idle_seconds: float = 0) -> None:
    """For each connection that this process opens from now on. With `idle_seconds`, no transaction may idle longer."""

    def guard(connection: Any, **_: object) -> None:
        with connection.cursor() as cursor:
            cursor.execute(f"{_KEEPALIVES}; SET idle_in_transaction_session_timeout = {int(idle_seconds * 1000)}")

    connection_created.connect(guard, weak=False)


def allow_long_transaction() -> None:
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
