from uuid import UUID, uuid4

from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import transaction
from django.utils import timezone

from runs.actions.ingest import lock_open_run
from runs.models import LogChunk
from teams.refusals import Conflict


@transaction.atomic
def append_log(run_id: UUID | str, data: bytes, offset: int | None = None) -> int:
    """Returns the log's new size. With the `offset` at which `data` begins, sending it again changes nothing."""
    run = lock_open_run(run_id)
    if offset is not None:
        if offset > run.log_size:
            raise Conflict(f"The log holds {run.log_size} bytes, so nothing can be added at {offset}.", "offset")
        data = data[run.log_size - offset :]
    if data:
        # Never the same key twice: a write to S3 that was given up may still arrive, after the one that replaced it.
        key = default_storage.save(f"runs/{run.id}/log/{run.log_size:016d}-{uuid4().hex[:8]}", ContentFile(data))
        LogChunk.objects.create(run=run, offset=run.log_size, size=len(data), key=key)
        run.log_size += len(data)
        run.last_heard_at = timezone.now()
        run.save(update_fields=["log_size", "last_heard_at"])
    return run.log_size
