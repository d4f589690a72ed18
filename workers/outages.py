"""Work that has to outlive outages of the database, and connections that hold no locks through one."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.db import InterfaceError, OperationalError, connection
from django.db.backends.signals import connection_created

OUTAGES = (OperationalError, InterfaceError)
LOG_FAILURE_SECONDS = 60
logger = logging.getLogger(__name__)

# By default the server would notice a vanished host after two hours.
_KEEPALIVES = "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"


def beat_seconds(longest: float) -> float:
    """Several beats fit in one lease, so that missing a few costs nothing."""
    return min(longest, settings.LEASE_SECONDS / 6)


class RetriedTask:
    """A function that is called again later if it fails. Failures are logged once a minute at most."""

    def __init__(self, what: str, work: Callable[[], object]) -> None:
        self._what = what
        self._work = work
        self._quiet_until = 0.0

    def attempt(self) -> bool:
        try:
            self._work()
        except Exception as error:
            connection.close()
            self._log_failure(error)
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

    def _log_failure(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + LOG_FAILURE_SECONDS
            cause = str(error).partition("\n")[0]
            logger.warning("Could not %s; trying again: %s", self._what, cause, exc_info=not isinstance(error, OUTAGES))


def guard_connections(idle_seconds: float = 0) -> None:
    """Has Postgres release this process's locks if its host vanishes, or a transaction idles for `idle_seconds`.

    It applies to each connection that is opened from now on.
    """

    def guard(connection: Any, **_: object) -> None:
        with connection.cursor() as cursor:
            cursor.execute(f"{_KEEPALIVES}; SET idle_in_transaction_session_timeout = {int(idle_seconds * 1000)}")

    connection_created.connect(guard, weak=False)


def allow_long_transaction() -> None:
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
