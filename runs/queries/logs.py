from collections.abc import Iterator

from django.core.files.storage import default_storage

from runs.models import Run
from teams.refusals import Conflict

BLOCK_BYTES = 256 * 1024


def require_log(run: Run) -> None:
    """A pruned log must not pass for an empty one."""
    if not run.log_size and "log" in run.pruned:
        raise Conflict("The log was pruned by retention. The evidence keeps its hash.")


def read_log(run: Run, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """The bytes from `start` up to `end`, in blocks. It stops at the size that `run` was loaded with."""
    end = run.log_size if end is None else min(end, run.log_size)
    chunks = run.log_chunks.filter(offset__lt=end).order_by("offset")
    first = chunks.filter(offset__lte=start).values_list("offset", flat=True).last()
    for chunk in chunks.filter(offset__gte=first or 0).iterator():
        position, stop = max(start - chunk.offset, 0), min(end - chunk.offset, chunk.size)
        with default_storage.open(chunk.key) as stored:
            stored.seek(position)
            while position < stop and (block := stored.read(min(BLOCK_BYTES, stop - position))):
                position += len(block)
                yield block
