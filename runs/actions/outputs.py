import bz2
import gzip
import hashlib
import heapq
import lzma
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from uuid import UUID

from django.conf import settings
from django.core.files.storage import default_storage
from django.db import transaction
from django.utils import timezone

from heldout.files import UNFINISHED_FOLDER, matches
from runs.actions.ingest import ingest_locked, lock_open_run
from runs.actions.ingest.batch import lock_run
from runs.actions.storage import BLOCK_BYTES, Readable, StorageUnavailable, store
from runs.models import EarlierOutput, Output, Run, UnstoredFiles
from runs.models.files import OutputVersion
from runs.protocol.fields import LATER_FOLDER, inner_path
from runs.protocol.text import storable
from runs.protocol.vocabulary import RunKind, Status
from runs.queries.outputs import plan_rollback
from runs.runtimes.capture import Masker
from teams.access import require_role
from teams.actions.audit import record
from teams.keys import decrypt
from teams.models import Membership, Role, Secret
from teams.refusals import Conflict, Forbidden, Refused


# MERGED masking.py:
def masker_for(team_id: UUID, *others: str) -> Masker:
    """A job may hold any of the team's secrets. An external one also holds the token that it reports with."""
    values = list(others)
    for secret in Secret.objects.filter(team=team_id):
        # A secret that cannot be read any more must not cost a run its events.
        with suppress(Refused):
            values.append(decrypt(secret.ciphertext, secret.name))
    return Masker(values)


# MERGED output_contents.py: What an output's bytes show as they stream into storage. They are never changed.
# A zip's directory ends with a record that lies within this distance of the end.
_ZIP_TAIL_BYTES = 22 + 65_535
_ZIP = b"PK\x03\x04"
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
# An archive is searched up to this many times its own size, so that a bomb costs little.
_MOST_EXPANSION = 100
_TENSOR_END = re.compile(rb'"data_offsets"\s*:\s*\[\s*\d+\s*,\s*(\d{1,20})')


class Contents:
    """Read through it, and then ask. `stored` is the version that the file will replace."""

    def __init__(self, source: Readable, masker: Masker, stored: Output | None = None) -> None:
        self._found = False
        self._source, self._masker, self._stored = source, masker, stored
        self._size = 0
        self._head = self._tail = b""
        self._start = hashlib.sha256()

    def read(self, size: int, /) -> bytes:
        block = self._source.read(size)
        if self._stored:
            self._start.update(block[: max(self._stored.size - self._size, 0)])
        self._head += block[: BLOCK_BYTES - len(self._head)]
        self._size += len(block)
        # A secret may lie across two blocks.
        window = self._tail + block
        self._found = self._found or self._masker.found_in(window)
        self._tail = window[-max(self._masker.longest, _ZIP_TAIL_BYTES) :]
        return block

    def holds_secret(self, key: str) -> bool:
        """A compressed file is read again from the storage, to look inside."""
        if self._found or not (self._masker.longest and self._head.startswith((_ZIP, *_COMPRESSED))):
            return self._found
        inside, most = Contents(_Unpacked(key, self._head), self._masker), _MOST_EXPANSION * self._size + BLOCK_BYTES
        while inside.read(BLOCK_BYTES) and not inside._found and inside._size < most:
            pass
        return inside._found

    def extends(self, stored: Output) -> bool:
        """Whether the file has only been added to, as a log is."""
        return self._start.hexdigest() == stored.sha256

    def is_complete(self, path: str) -> bool | None:
        """For the formats that checkpoints are made of. `torch.save` and NumPy's `savez` write zips."""
        if self._head.startswith(_ZIP):
            return b"PK\x05\x06" in self._tail
        if path.endswith(".json") and self._head.lstrip().startswith((b"{", b"[")):
            # An indented bracket closes only a part.
            return self._tail.rstrip().endswith((b"}", b"]")) and not re.search(rb"\n +[]}]\s*\Z", self._tail[-200:])
        if path.endswith(".safetensors") and self._head[8:9] == b"{":
            header = 8 + struct.unpack("<Q", self._head[:8])[0]
            data = max(map(int, _TENSOR_END.findall(self._head[:header])), default=0)
            # The full size proves nothing, since a writer may set it first.
            return False if self._size < header + data else None
        return None


class _Unpacked:
    """The compressed parts of a stored file, as far as they can be read."""

    def __init__(self, key: str, head: bytes) -> None:
        self._blocks = self._unpack(key, head)

    def read(self, size: int, /) -> bytes:
        try:
            return next(self._blocks, b"")
        except StorageUnavailable:
            raise
        except _DAMAGE:
            return b""

    def _unpack(self, key: str, head: bytes) -> Iterator[bytes]:
        with default_storage.open(key) as stored:
            if head.startswith(_ZIP):
                archive = zipfile.ZipFile(stored)
                parts = (archive.open(each) for each in archive.infolist() if each.compress_type != zipfile.ZIP_STORED)
            else:
                parts = (unpack(stored) for magic, unpack in _COMPRESSED.items() if head.startswith(magic))
            for part in parts:
                while block := part.read(BLOCK_BYTES):
                    yield block


# MERGED outputs.py: Stores and removes outputs. While a job runs, the version that each change displaces is kept too.
# A recipe's job publishes whole checkpoints, and checks their hashes when it resumes.
_ROLLED_BACK = (RunKind.CUSTOM, RunKind.EXTERNAL)


@dataclass(frozen=True)
class Origin:
    """What the sender knows of a file."""

    size: int = 0
    written_at: datetime = field(default_factory=timezone.now)
    writing: bool = False
    # Where it lies on this host, once its job has ended.
    location: Path | None = None
    # Those that the job holds, which need not be the team's any more.
    secrets: Collection[str] = ()


def store_output(run_id: UUID | str, path: str, source: Readable, origin: Origin | None = None) -> Output:
    """Store a file, replacing an earlier version of it only once the new one has arrived."""
    new, contents = _receive(run_id, path, source, origin or Origin())
    try:
        with transaction.atomic():
            run = lock_open_run(run_id)
            if old := run.outputs.filter(path=new.path).first():
                _retire(run, old, keep=not contents.extends(old) or (new.writing and new.size > old.size))
            run.earlier_outputs.filter(path=new.path).update(removed_at=None)
            new.save()
    except Conflict:
        default_storage.delete(new.key)
        raise
    return new


def add_late_output(run_id: UUID, path: str, source: Readable, origin: Origin) -> None:
    """For a run that has ended. Its signed evidence names the outputs that it had, so none of those is replaced."""
    new, _ = _receive(run_id, path, source, origin)
    try:
        with transaction.atomic():
            run = lock_run(run_id)
            if run.deleted_at:
                raise Run.DoesNotExist
            outputs = run.outputs
            while (taken := outputs.filter(path=new.path).first()) and taken.sha256 != new.sha256:
                new.path = LATER_FOLDER + new.path
            if taken:
                transaction.on_commit(partial(default_storage.delete, new.key))
            else:
                new.save()
    except Run.DoesNotExist:
        default_storage.delete(new.key)
        raise


@transaction.atomic
def remove_output(run_id: UUID | str, path: str) -> None:
    run = lock_open_run(run_id)
    for output in run.outputs.filter(path=path):
        if _retire(run, output, keep=True):
            # A whole cycle of saving has passed since these went. A small scratch file says nothing of a checkpoint.
            _delete(run.earlier_outputs.filter(removed_at__lt=output.stored_at, size__lte=2 * output.size))
        run.earlier_outputs.filter(path=path).update(removed_at=timezone.now())


@transaction.atomic
def settle_outputs(run_id: UUID | str, status: Status, exit_code: int | None) -> None:
    """For when the job has ended. Unless it succeeded, a save that it did not finish gives way to the one before."""
    run = lock_open_run(run_id)
    if status != Status.SUCCEEDED and run.kind in _ROLLED_BACK:
        rollback = plan_rollback(run, crashed=exit_code != 0)
        for output in rollback.unfinished:
            path = UNFINISHED_FOLDER + output.path
            while run.outputs.filter(path=path).exists():
                path = UNFINISHED_FOLDER + path
            run.outputs.filter(pk=output.pk).update(path=path)
        for earlier in rollback.restored:
            run.outputs.create(**earlier.version_fields())
            earlier.delete()
    _delete(run.earlier_outputs.all())


def holds_secret(output: Output) -> bool:
    if output.holds_secret is None:
        if not (masker := masker_for(output.run.team_id)).longest:
            return False
        try:
            with default_storage.open(output.key) as stored:
                contents = Contents(stored, masker)
                while contents.read(BLOCK_BYTES):
                    pass
        except FileNotFoundError:
            return False
        output.holds_secret = contents.holds_secret(output.key)
        output.save(update_fields=["holds_secret"])
    return output.holds_secret


def require_readable(member: Membership, output: Output) -> None:
    """A member can give any of the team's secrets to a job, and so learn it. A viewer cannot."""
    if not member.can_launch and holds_secret(output):
        raise Forbidden(f"{output.path} holds one of the team's secrets, so a viewer cannot download it.")


def _receive(run_id: UUID | str, path: str, source: Readable, origin: Origin) -> tuple[Output, Contents]:
    """Puts the bytes in storage. The row is not saved yet."""
    try:
        path = inner_path(path)
    except ValueError as error:
        raise Refused(f"An output's path {error}.", "path") from None
    masker = masker_for(Run.objects.values_list("team_id", flat=True).get(pk=run_id), *origin.secrets)
    contents = Contents(source, masker, Output.objects.filter(run_id=run_id, path=path).first())
    stored = store(f"runs/{run_id}/outputs", path, contents, origin.size, origin.location)
    output = Output(run_id=run_id, written_at=origin.written_at, writing=origin.writing, **stored.model_dump())
    output.holds_secret, output.complete = contents.holds_secret(stored.key), contents.is_complete(path)
    return output, contents


def _retire(run: Run, output: Output, *, keep: bool) -> bool:
    """Returns whether it was kept. A version that may be partial never displaces a whole one."""
    if keep and run.kind in _ROLLED_BACK and output.size and not output.writing and output.complete is not False:
        _delete(run.earlier_outputs.filter(path=output.path))
        EarlierOutput.objects.create(run=run, **output.version_fields())
        output.delete()
        return True
    _delete([output])
    return False


def _delete(versions: Iterable[OutputVersion]) -> None:
    for version in versions:
        transaction.on_commit(partial(default_storage.delete, version.key))
        version.delete()


# MERGED unstored.py: The record of the files that a worker keeps for a run, and what a member can ask of them.
LISTED = 1000
EVERYTHING = "**"


class UnstoredFile(NamedTuple):
    path: str
    size: int
    # Follows "because".
    reason: str


def expiry() -> datetime:
    return timezone.now() + timedelta(days=settings.UNSTORED_DAYS)


def record_unstored(run_id: UUID, files: list[UnstoredFile]) -> None:
    if files:
        UnstoredFiles.objects.create(run_id=run_id, kept_until=expiry(), **_summary(files))


@transaction.atomic
def request_storing(member: Membership, run: Run, patterns: list[str]) -> None:
    """The worker does it, since only it has the files. With no pattern, it stores all of them."""
    require_role(member, Role.MEMBER)
    unstored = _locked(run)
    for pattern in patterns if unstored.count <= LISTED else ():
        if not any(matches(pattern, file["path"]) for file in unstored.files):
            raise Refused(f"No file that the worker keeps matches {pattern}.", "patterns")
    unstored.requested, unstored.problem = sorted({*unstored.requested, *(patterns or [EVERYTHING])}), None
    unstored.save(update_fields=["requested", "problem"])
    record(member, "run.store_files", run.id, name=run.name)


@transaction.atomic
def discard_unstored(member: Membership, run: Run) -> None:
    require_role(member, Role.MEMBER)
    unstored = _locked(run)
    if unstored.requested:
        raise Conflict("Some of these files are being stored. Wait for that, and then discard the rest.")
    record(member, "run.discard_files", run.id, name=run.name, files=unstored.count)
    unstored.delete()


@transaction.atomic
def finish_request(run_id: UUID, patterns: list[str], left: list[UnstoredFile] | None, problem: str | None) -> None:
    """`left` is what the worker still keeps, or None if it could not look."""
    rows = UnstoredFiles.objects.select_for_update().filter(run_id=run_id)
    if left == []:
        rows.delete()
    elif unstored := rows.first():
        # More may have been asked for meanwhile.
        requested = [pattern for pattern in unstored.requested if pattern not in patterns]
        # Someone wants these, so they wait for the cause to be put right.
        later = {"kept_until": expiry()} if problem and left else {}
        rows.update(requested=requested, problem=problem, **later, **(_summary(left) if left else {}))


def _locked(run: Run) -> UnstoredFiles:
    if unstored := UnstoredFiles.objects.select_for_update().filter(run=run, kept_until__gt=timezone.now()).first():
        return unstored
    raise Conflict("No worker keeps files of this run: they have been stored or discarded, or their time is up.")


def _summary(files: list[UnstoredFile]) -> dict[str, object]:
    largest = heapq.nsmallest(LISTED, files, key=lambda file: (-file.size, file.path))
    return {
        "count": len(files),
        "size": sum(file.size for file in files),
        "files": [file._asdict() for file in largest],
    }


# MERGED delivery.py: What a supervisor sends, in ways that make sending it twice harmless.
def delivered_offsets(run_id: UUID) -> tuple[int, int]:
    """How much of the log's spool, and of the events' spool, is stored."""
    log_size, delivered = Run.objects.values_list("log_size", "delivered").get(pk=run_id)
    return log_size, delivered.get("events", 0)


@transaction.atomic
def deliver_events(run_id: UUID, lines: Sequence[object], start: int, end: int) -> int:
    """Store the lines that fill the spool from `start` to `end`, unless they are stored. Returns where to go on."""
    run = lock_open_run(run_id)
    if (stored := run.delivered.get("events", 0)) != start:
        return int(stored)
    run.delivered |= {"events": end}
    ingest_locked(run, lines, also_save=["delivered"])
    return end


def record_provenance(run_id: UUID, provenance: dict[str, Any]) -> None:
    Run.objects.filter(pk=run_id, ingested_at=None).update(provenance=storable(provenance))
