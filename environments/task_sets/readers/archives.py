"""Tells an import's tables from its images and audio, which may come loose or in archives. Nothing is extracted."""

import gzip
import io
import re
import tarfile
import tempfile
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO

from environments.episodes import Split
from environments.task_sets.dataset_files import NOT_DATA
from environments.task_sets.table import (
    MAX_BULK_MIB,
    MAX_FILES,
    MAX_FILES_MIB,
    MAX_ROWS,
    MEBIBYTE,
    BadRow,
    Unreadable,
    quoted,
)
from heldout.files import MEDIA_FILE, TABLE_FILE
from heldout.media import media_type
from runs.evidence.bundle.layout import is_litter

_BULKY = re.compile(r"\.(?:zip|tar|tgz|tar\.gz|parquet)$", re.IGNORECASE)
_DAMAGE = (OSError, EOFError, ValueError, NotImplementedError, zlib.error, zipfile.BadZipFile, tarfile.TarError)
_TAR_HEADER = 512


@dataclass(frozen=True)
class Source:
    name: str
    # An archive or a Parquet file may be too large to hold in memory.
    content: bytes | IO[bytes]
    split: Split | None = None

    def open(self) -> IO[bytes]:
        """At its start. Whoever made the source closes it."""
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        self.content.seek(0)
        return self.content


def check_sizes(sizes: Sequence[tuple[str, int]]) -> None:
    """Each file's name and size."""
    if len(sizes) > MAX_FILES:
        advice = " Put the images and audio in a zip." * any(MEDIA_FILE.search(name) for name, _ in sizes)
        raise Unreadable(f"A task set is made from at most {MAX_FILES} files, and these are {len(sizes):,}.{advice}")
    total = sum(size for _, size in sizes)
    tables = sum(size for name, size in sizes if not (_BULKY.search(name) or MEDIA_FILE.search(name)))
    for size, most, what in ((tables, MAX_FILES_MIB, "of tables"), (total, MAX_BULK_MIB, "in all")):
        if size > most * MEBIBYTE:
            raise Unreadable(
                f"This is {size / MEBIBYTE:,.0f} MiB. A task set is made from at most {most:,} MiB {what}."
            )


@dataclass(frozen=True, slots=True, eq=False)
class Member:
    path: str
    size: int
    open: Callable[[], IO[bytes]]

    def read(self) -> bytes:
        if self.size > MAX_FILES_MIB * MEBIBYTE:
            raise Unreadable(f"{quoted(self.path)} unpacks to more than the limit of {MAX_FILES_MIB} MiB.")
        with _naming_damage(self.path):
            return self.open().read(self.size)


class Attachments:
    """Finds a file by the name in a table, which may have more or fewer folders before it than the archive has."""

    def __init__(self, members: Sequence[Member] = ()) -> None:
        self.count = len(members)
        self._by_name: dict[str, list[Member]] = defaultdict(list)
        for member in members:
            name = _steps(member.path)[-1].casefold()
            for key in {name, name.rpartition(".")[0] or name}:
                self._by_name[key].append(member)
        # For each file that was found though the table names folders above it: that name.
        self._found_as: dict[Member, list[str]] = {}

    def has(self, name: str) -> bool:
        return bool(self.count and (steps := _steps(name)) and steps[-1].casefold() in self._by_name)

    def find(self, name: str, folder: str = "") -> Member | None:
        """`folder` is the table's own."""
        steps = _steps(name)
        members = self._by_name.get(steps[-1].casefold(), []) if steps else []
        ranks = {member: rank for member in members if (rank := _fit(_steps(member.path), steps, _steps(folder)))}
        best = max(ranks.values(), default=None)
        found = [member for member in ranks if ranks[member] == best]
        if len(found) > 1:
            raise BadRow(f"names {quoted(name)}, which could be {quoted(found[0].path)} or {quoted(found[1].path)}")
        if found and len(steps) > len(_steps(found[0].path)) and self._found_as.setdefault(found[0], steps) != steps:
            raise BadRow(f"names {quoted(name)}, and another row has a file of that name in another folder")
        return found[0] if found else None


def _steps(path: str) -> list[str]:
    """Windows writes backslashes, and macOS takes accents apart."""
    return [
        step for step in re.split(r"[/\\]", unicodedata.normalize("NFC", path.strip())) if step not in ("", ".", "..")
    ]


def _fit(path: list[str], named: list[str], folder: list[str]) -> tuple[bool, int, bool] | None:
    """None unless one path ends with the other. The greater fits better."""
    shared = min(len(path), len(named))
    ours, theirs = "/".join(path[-shared:-1]), "/".join(named[-shared:-1])
    if ours.casefold() != theirs.casefold():
        return None
    return path[:-1] == [*folder, *named[:-1]], shared, (ours, path[-1]) == (theirs, named[-1])


def unpacked(sources: Sequence[Source], stack: ExitStack) -> tuple[list[Source], Attachments]:
    """Tables in an archive count only where none comes beside it."""
    tables: list[Source] = []
    members: list[Member] = []
    packed: list[tuple[Member, Split | None]] = []
    for source in sources:
        if (inside := _members_of(source, stack)) is not None:
            members += inside
            packed += [(each, source.split) for each in inside if _is_table(each.path)]
        elif len(sources) > 1 and (MEDIA_FILE.search(source.name) or _is_media(source)):
            members.append(Member(source.name, source.open().seek(0, io.SEEK_END), source.open))
        else:
            tables.append(source)
    if not tables:
        if not packed:
            raise Unreadable("There is no table among these files. Add one that names each file beside its answer.")
        check_sizes([(member.path, member.size) for member, _ in packed])
        tables = [Source(member.path, member.read(), split) for member, split in packed]
    return tables, Attachments([each for each in members if MEDIA_FILE.search(each.path) or "." not in each.path])


def _is_table(path: str) -> bool:
    return bool(TABLE_FILE.search(path)) and not NOT_DATA.fullmatch(path)


def _is_media(source: Source) -> bool:
    """A table may well begin with "ID3", or in UTF-16 as an MP3 does."""
    return media_type(source.open().read(16)) not in (None, "audio/mpeg")


def _members_of(source: Source, stack: ExitStack) -> list[Member] | None:
    """None if it is no archive."""
    start = source.open().read(_TAR_HEADER)
    if start.startswith(b"PK\x03\x04"):
        listed = _zip_members(source, stack)
    elif _is_tar(start) or (start.startswith(b"\x1f\x8b") and _is_tar(_gunzipped_start(source))):
        listed = _tar_members(source, stack, is_packed=not _is_tar(start))
    else:
        return None
    if listed is None:
        return None
    with _naming_damage(source.name):
        members = list(islice(listed, MAX_ROWS + 1))
    if len(members) > MAX_ROWS or sum(member.size for member in members) > MAX_BULK_MIB * MEBIBYTE:
        raise _too_large(source)
    return sorted((each for each in members if _steps(each.path) and not is_litter(each.path)), key=lambda m: m.path)


def _zip_members(source: Source, stack: ExitStack) -> Iterator[Member] | None:
    try:
        archive = stack.enter_context(zipfile.ZipFile(source.open()))
    except _DAMAGE:
        raise Unreadable(f"{quoted(source.name)} is damaged or cut short.") from None
    # A workbook, or another office document, which the workbook's reader then names.
    if {"xl/workbook.xml", "[Content_Types].xml", "mimetype"} & set(archive.namelist()):
        return None
    if any(each.flag_bits & 1 for each in archive.infolist()):
        raise Unreadable(f"{quoted(source.name)} has a password. Pack it again without one.")
    files = (each for each in archive.infolist() if not each.is_dir())
    return (Member(_name_of(each), each.file_size, partial(archive.open, each)) for each in files)


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without saying so."""
    with suppress(UnicodeError):
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    return member.filename


def _is_tar(start: bytes) -> bool:
    return start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]


def _gunzipped_start(source: Source) -> bytes:
    with suppress(*_DAMAGE):
        return gzip.GzipFile(fileobj=source.open(), mode="rb").read(_TAR_HEADER)
    return b""


def _tar_members(source: Source, stack: ExitStack, is_packed: bool) -> Iterator[Member]:
    file = source.open()
    if is_packed:
        # Rows name their files in any order, and gzip can be read only from its start.
        packed, file = gzip.GzipFile(fileobj=file, mode="rb"), stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        while file.write(packed.read(MEBIBYTE)):
            if file.tell() > MAX_BULK_MIB * MEBIBYTE:
                raise _too_large(source)
        file.seek(0)
    archive = stack.enter_context(tarfile.TarFile(fileobj=file, errors="replace"))
    for each in archive:
        if each.isfile():
            yield Member(each.name, each.size, partial(archive.fileobject, archive, each))


def _too_large(source: Source) -> Unreadable:
    return Unreadable(f"{quoted(source.name)} holds more than the limit of {MAX_ROWS:,} files or {MAX_BULK_MIB:,} MiB.")


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE:
        raise Unreadable(f"{quoted(name)} is damaged or cut short.") from None
