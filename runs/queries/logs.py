from collections.abc import Iterator

from django.core.files.storage import default_storage
from django.db.models import Subquery
from django.db.models.functions import Coalesce

from runs.models import Run
from teams.refusals import Conflict

BLOCK_BYTES = 256 * 1024
CHUNKS_AT_ONCE = 2000


def require_log(run: Run) -> None:
    """A pruned log must not pass for an empty one."""
    if not run.log_size and "log" in run.pruned:
        raise Conflict("The log was pruned by retention. The evidence keeps its hash.")


def read_log(run: Run, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """The bytes from `start` up to `end`, in blocks. It stops at the size that `run` was loaded with."""
    end = run.log_size if end is None else min(end, run.log_size)
    for offset, size, key in _chunks(run, start, end):
        position, stop = max(start - offset, 0), min(end - offset, size)
        with default_storage.open(key) as stored:
            stored.seek(position)
            while position < stop and (block := stored.read(min(BLOCK_BYTES, stop - position))):
                position += len(block)
                yield block


def _chunks(run: Run, start: int, end: int) -> Iterator[tuple[int, int, str]]:
    """Begins with the chunk that holds the first byte."""
    while start < end:
        first = run.log_chunks.filter(offset__lte=start).order_by("-offset").values("offset")[:1]
        chunks = run.log_chunks.filter(offset__gte=Coalesce(Subquery(first), 0), offset__lt=end).order_by("offset")
        found = list(chunks.values_list("offset", "size", "key")[:CHUNKS_AT_ONCE])
        yield from found
        if len(found) < CHUNKS_AT_ONCE:
            return
        start = found[-1][0] + found[-1][1]
