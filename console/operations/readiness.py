"""What a web process needs to answer requests. The broker is not among it: without one, runs only wait to start."""

import logging
from collections.abc import Callable
from functools import cache

from django.db import connection

from console.services.database import is_migrated
from console.services.storage import require_own_storage

logger = logging.getLogger(__name__)


def readiness() -> dict[str, bool]:
    return {"database": _passes("database", _query), "storage": _passes("storage", require_own_storage)}


def _query() -> None:
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    _require_migrations()


@cache
def _require_migrations() -> None:
    """Reading the migrations is slow, and only a success is remembered."""
    if not is_migrated():
        raise LookupError("it lacks migrations that this version needs")


def _passes(name: str, check: Callable[[], object]) -> bool:
    try:
        check()
    except Exception as error:  # Each kind of storage has errors of its own.
        logger.warning("The %s is not ready: %s", name, str(error).partition("\n")[0])
        return False
    return True
