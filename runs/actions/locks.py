"""Locks that last until the transaction ends."""

from uuid import UUID

from django.db import connection

from runs.models import Run
from teams.refusals import Conflict

_BULKY = ("spec", "request", "config", "provenance", "notes")


def lock_run(run_id: UUID | str) -> Run:
    """Serialises everything that adds to a run's evidence."""
    return Run.with_deleted.select_for_update(no_key=True).defer(*_BULKY).get(pk=run_id)


def require_open(run: Run) -> Run:
    if run.ingested_at:
        raise Conflict("This run has finished and its evidence is sealed, so nothing can be added to it.")
    return run


def lock_open_run(run_id: UUID | str) -> Run:
    return require_open(lock_run(run_id))


def advisory_lock(name: str, *, wait: bool = True, shared: bool = False) -> bool:
    """Returns whether it was taken."""
    function = f"pg{'' if wait else '_try'}_advisory_xact_lock{'_shared' if shared else ''}"
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {function}(hashtextextended(%s, 0))", [name])
        return wait or bool(cursor.fetchone()[0])
