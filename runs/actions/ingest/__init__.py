from runs.actions.ingest.batch import IngestReport, ingest, ingest_locked
from runs.actions.locks import lock_open_run

__all__ = ["IngestReport", "ingest", "ingest_locked", "lock_open_run"]
