"""The run's row, which every batch locks and writes. In plain SQL, since the ORM took longer than Postgres."""

from collections.abc import Sequence
from uuid import UUID

from django.db import connection

from runs.actions.ingest.rows import select_rows
from runs.models import Run
from teams.prepared import run_prepared
from teams.refusals import Conflict

_FIELDS = {field.attname: field for field in Run._meta.fields}
_BULKY = ("spec", "request", "config", "provenance", "notes")


def lock_run(run_id: UUID | str) -> Run:
    """Serialises everything that adds to a run's evidence."""
    for row in select_rows(Run, "id = %s FOR NO KEY UPDATE", run_id, without=_BULKY):
        return Run.from_db(connection.alias, list(row), list(row.values()))
    raise Run.DoesNotExist


def require_open(run: Run) -> Run:
    if run.ingested_at:
        raise Conflict("This run has finished and its evidence is sealed, so nothing can be added to it.")
    return run


def lock_open_run(run_id: UUID | str) -> Run:
    return require_open(lock_run(run_id))


def save_locked(run: Run, columns: Sequence[str]) -> None:
    changes = ", ".join(f"{column} = %s" for column in columns)
    values = [_FIELDS[column].get_db_prep_save(getattr(run, column), connection) for column in columns]
    run_prepared(f"UPDATE runs_run SET {changes} WHERE id = %s", [*values, run.id])
