"""Stores the images and audio that a batch of events brings, and notes those that its traces name."""

from collections.abc import Iterator
from functools import cached_property

from django.conf import settings
from django.db.models import Sum
from django.db.models.functions import Length

from heldout.media import may_hold_file, without_media
from runs.actions.media import store_media, use_media
from runs.models import MediaChunk, MediaTally, Run
from runs.protocol.events import MediaEvent, TaskEvent
from runs.protocol.media import media_in
from teams.refusals import Refused


class MediaWriter:
    """The caller holds the run's lock."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._named: set[str] = set()
        self._files: dict[str, bytes] = {}
        self._holders: list[tuple[TaskEvent, set[str]]] = []
        self._causes: dict[str, str] = {}

    def detach(self, event: TaskEvent, line: bytes) -> bool:
        """Puts parts in the place of the files that the trace holds in base64. Returns whether there were any."""
        # Few lines have media, and looking through a trace takes longer than storing it.
        if not ((b"image" in line or b"audio" in line) and (b'"sha256"' in line or may_hold_file(line))):
            return False
        trace, files = without_media(event.trace())
        for name, value in trace.items():
            setattr(event, name, value)
        self._named |= {part["sha256"] for part in media_in(trace)}
        self._files |= files
        self._holders.append((event, set(files)))
        return bool(files)

    def save(self, chunks: dict[int, MediaEvent]) -> dict[int, str]:
        """Returns why a chunk was refused, by its index."""
        if not (named := self._named | {chunk.sha256 for chunk in chunks.values()}):
            return {}
        missing, refused = use_media(self._run.team_id, named, run_id=self._run.id), {}
        for index, chunk in chunks.items():
            try:
                if chunk.sha256 in missing and chunk.sha256 not in self._files:
                    self._add(chunk)
            except Refused as error:
                refused[index] = str(error)
        for sha256 in sorted(missing & self._files.keys()):
            try:
                self._check_room(len(self._files[sha256]))
                self._spend(store_media(self._run.team_id, [sha256], self._files.__getitem__))
            except Refused as error:
                self._causes[sha256] = str(error)
        return refused | {
            index: self._causes[each.sha256] for index, each in chunks.items() if each.sha256 in self._causes
        }

    def losses(self) -> Iterator[tuple[TaskEvent, str]]:
        """After `save`: the events that held a file which was refused, each with a sentence. Their results stand."""
        for event, held in self._holders:
            for sha256 in held & self._causes.keys():
                yield event, f"An image or a sound was not stored. {self._causes[sha256]}"

    def _add(self, chunk: MediaEvent) -> None:
        """Chunks may come in any order, and more than once."""
        if len(chunk.data) == chunk.size:
            self._files[chunk.sha256] = chunk.data
            return
        waiting = self._run.media_chunks.filter(sha256=chunk.sha256)
        if not waiting.filter(offset=chunk.offset).exists():
            self._check_room(len(chunk.data))
            MediaChunk.objects.create(run=self._run, sha256=chunk.sha256, offset=chunk.offset, data=chunk.data)
            self._spend(len(chunk.data))
        if (size := waiting.aggregate(size=Sum(Length("data")))["size"]) >= chunk.size:
            self._files[chunk.sha256] = b"".join(waiting.order_by("offset").values_list("data", flat=True))
            waiting.delete()
            self._spend(-size)

    def _check_room(self, size: int) -> None:
        quota = min((self._run.spec or {}).get("disk_mb") or settings.DISK_MB, settings.DISK_MB)
        if self._tally.size + size > quota * 2**20:
            raise Refused(f"A run's images and audio must fit in its disk quota of {quota} MiB.")

    def _spend(self, size: int) -> None:
        self._tally.size += size
        self._tally.save()

    @cached_property
    def _tally(self) -> MediaTally:
        return MediaTally.objects.get_or_create(run=self._run)[0]
