"""Reads and searches a log of any size, in constant memory and a bounded time for each call."""

from collections.abc import Iterator
from dataclasses import dataclass

from django.core.files.storage import default_storage
from django.db.models import Subquery
from django.db.models.functions import Coalesce

from runs.models import Run
from teams.refusals import Conflict, Refused

BLOCK_BYTES = 256 * 1024
CHUNKS_AT_ONCE = 2000

MOST_HITS = 200
MOST_CHARACTERS = 200
SEARCHED_BYTES = 256 * 1024 * 1024
LONGEST_LINE = 1024 * 1024
CONTEXT_BYTES = 200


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


@dataclass(frozen=True)
class Hit:
    # Where the match begins in the log.
    offset: int
    # The match and some of its line.
    text: str


@dataclass(frozen=True)
class LogSearch:
    hits: list[Hit]
    # Where to go on from, if the search stopped before the end of the log.
    next: int | None


def search_log(run: Run, text: str, start: int = 0) -> LogSearch:
    """One hit for each line that holds `text`. Case is ignored for the letters A to Z."""
    if not 0 < len(text) <= MOST_CHARACTERS:
        raise Refused(f"Search for 1 to {MOST_CHARACTERS} characters.", "q")
    require_log(run)
    needle = text.encode(errors="replace").lower()
    hits: list[Hit] = []
    for offset, lines in _whole_lines(run, start, overlap=len(needle) - 1):
        if offset - start >= SEARCHED_BYTES:
            return LogSearch(hits, offset)
        for at in _first_in_each_line(lines.lower(), needle):
            if len(hits) == MOST_HITS:
                return LogSearch(hits, offset + lines.rfind(b"\n", 0, at) + 1)
            hits.append(Hit(offset + at, _excerpt(lines, at, len(needle))))
    return LogSearch(hits, None)


def _whole_lines(run: Run, offset: int, overlap: int) -> Iterator[tuple[int, bytes]]:
    """An endless line is cut into parts that overlap, so that a match across a cut is still found."""
    held = b""
    for block in read_log(run, offset):
        held += block
        if cut := held.rfind(b"\n") + 1:
            yield offset, held[:cut]
        elif len(held) > LONGEST_LINE:
            yield offset, held
            cut = len(held) - overlap
        offset, held = offset + cut, held[cut:]
    if held:
        yield offset, held


def _first_in_each_line(lines: bytes, needle: bytes) -> Iterator[int]:
    at = lines.find(needle)
    while at >= 0:
        yield at
        line_end = lines.find(b"\n", at)
        at = lines.find(needle, line_end + 1) if line_end >= 0 else -1


def _excerpt(lines: bytes, at: int, length: int) -> str:
    before = lines[max(at - CONTEXT_BYTES, 0) : at].replace(b"\r", b"\n").rpartition(b"\n")[2]
    after = lines[at : at + length + CONTEXT_BYTES].replace(b"\r", b"\n").partition(b"\n")[0]
    return (before + after).decode(errors="replace")
