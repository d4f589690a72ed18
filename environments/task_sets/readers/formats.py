"""Reads the rows of one or more files, in any supported format, as one stream."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from environments.episodes import Split
from environments.task_sets.names import split_named
from environments.task_sets.options import Options, Report
from environments.task_sets.readers.archives import Source
from environments.task_sets.readers.json_tables import read_json
from environments.task_sets.readers.spreadsheets import read_delimited
from environments.task_sets.table import (
    MAX_FILES_MIB,
    MAX_UNPACKED_MIB,
    MEBIBYTE,
    BadRow,
    Cells,
    Table,
    Unreadable,
    quoted,
)

FORMATS = "CSV, TSV, JSON Lines, JSON, Parquet or .xlsx"
# A preview takes fewer rows where they hold more than this.
PREVIEW_ROW_BYTES = 16 * 1024
_OTHERS = {
    rb"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    rb"%PDF": "a PDF document",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file",
    rb"SQLite format": "a database",
    rb"\x89PNG|\xff\xd8\xff": "an image, which needs a table beside it",
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf": "compressed with something other than gzip",
    rb"version https://git-lfs": "a Git LFS pointer, and not the data that it points to",
    rb"(?i)\s*<(?:!doctype|html|\?xml|table)": "a web page or XML",
    rb"\{\\rtf": "a rich text document",
}
_COMMENT = re.compile(r"^[ \t]*(?://|#)[^\r\n]*", re.MULTILINE)
_JSON = re.compile(r"\s*(?:\{\s*[\"'}]|\[\s*[\[{\]\"])")


@dataclass(frozen=True, slots=True)
class SourceRow:
    # Such as "Row 7 of test.csv".
    place: str
    cells: Cells
    split: Split | None
    delimiter: str | None
    # Of its table, inside an archive.
    folder: str


def rows_of(sources: Sequence[Source], options: Options, report: Report, most: int | None) -> Iterator[SourceRow]:
    """`most` limits the rows of a preview, and is shared among the tables."""
    for source, split in zip(sources, _splits(sources, options), strict=True):
        name = source.name if len(sources) > 1 else None
        try:
            tables = _tables_in(source, options)
            for table in tables:
                share = most and max(most // len(sources) // len(tables), 1)
                # A name that tells a file's tables apart says more than the file's own.
                given = (table.split or split) if len(tables) > 1 else (split or table.split)
                yield from _table_rows(table, name, given, share, source.name.rpartition("/")[0])
                report.complete &= next(table.rows, None) is None
                report.sheets = table.sheets or report.sheets
                notes = (f"{name}: {note}" if name else note for note in table.notes)
                report.notes = list(dict.fromkeys([*report.notes, *notes]))
        except Unreadable as error:
            report.sheets = error.sheets or report.sheets
            raise Unreadable(f"{name}: {error}" if name else str(error), error.option) from None


def _splits(sources: Sequence[Source], options: Options) -> list[Split | None]:
    if options.split_by_content or options.evaluation_only:
        return [source.split for source in sources]
    # A dataset's file is named owner/name@commit/path, and only the path is about the file.
    splits = [source.split or _split_of(re.sub(r".*@[0-9a-f]+/", "", source.name)) for source in sources]
    if None in splits and {Split.HELD_OUT, Split.VALIDATION} & set(splits):
        unnamed = quoted(sources[splits.index(None)].name)
        advice = "Put train, validation or test in its name, or split by content."
        raise Unreadable(
            f"The other files' names give their splits, and {unnamed} does not. {advice}", "split_by_content"
        )
    return splits


def _split_of(path: str) -> Split | None:
    """The innermost name decides, so that training_data/test.csv is held out."""
    return next(filter(None, map(split_named, reversed(path.split("/")))), None)


def _table_rows(
    table: Table, name: str | None, split: Split | None, most: int | None, folder: str
) -> Iterator[SourceRow]:
    where = " in ".join(filter(None, (table.part and quoted(table.part), name)))
    for number, cells in islice(table.rows, most):
        if isinstance(cells, BadRow) or any(value not in (None, "") for value in cells.values()):
            place = f"{table.unit} {number:,}{' of ' * bool(where)}{where}"
            yield SourceRow(place, cells, split, table.delimiter, folder)
        if most and table.embedded() > most * PREVIEW_ROW_BYTES:
            return


def _tables_in(source: Source, options: Options) -> list[Table]:
    """The bytes decide the format, because a file's name is often wrong."""
    notes: list[str] = []
    is_parquet = source.open().read(4) == b"PAR1"
    content = b"" if is_parquet else source.open().read(MAX_FILES_MIB * MEBIBYTE + 1)
    if len(content) > MAX_FILES_MIB * MEBIBYTE:
        raise Unreadable(f"A table has at most {MAX_FILES_MIB} MiB.")
    if content.startswith(b"\x1f\x8b"):
        content = _unpacked(content)
    # These two libraries take a third of a second each to import.
    if is_parquet or content.startswith(b"PAR1"):
        from environments.task_sets.readers.parquet import read_parquet

        return [read_parquet(source.open() if is_parquet else io.BytesIO(content), notes)]
    if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        from environments.task_sets.readers.workbook import read_workbook

        return read_workbook(content, options, notes)
    for start, what in _OTHERS.items():
        if re.match(start, content[:1000]):
            raise Unreadable(f"This is {what}. Save the tasks as {FORMATS}.")
    text = _decoded(content, options.encoding)
    if text.count("\0", 0, 1000) > 3:
        raise Unreadable(f"This is not text. Save the tasks as {FORMATS}.")
    text = _without_fence(text)
    if _JSON.match(uncommented := _COMMENT.sub("", text)):
        return read_json(uncommented, notes)
    return [read_delimited(text, options, notes)]


def _decoded(content: bytes, encoding: str | None) -> str:
    """Unicode in any form. A code page must be named, since a wrong guess would change letters and signs unseen."""
    try:
        return content.decode(encoding or json.detect_encoding(content)).lstrip("\ufeff").rstrip("\x1a")
    except LookupError:
        raise Unreadable(f"{encoding} is not the name of an encoding.", "encoding") from None
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise Unreadable(
            f"Line {line:,} is not {(encoding or getattr(error, 'encoding', '')).upper()} text. Save the file as UTF-8 "
            "(in Excel, “CSV UTF-8”), or name its encoding: cp1252 is Windows in English and Western Europe.",
            "encoding",
        ) from None


def _without_fence(text: str) -> str:
    """A table that was copied from a chat comes inside one. Its lines keep their numbers."""
    opening = re.match(r"\s*```[a-z]*(?=[\r\n])", text)
    return text[opening.end() :].rstrip().removesuffix("```") if opening else text


def _unpacked(content: bytes) -> bytes:
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_UNPACKED_MIB * MEBIBYTE + 1)
    except (OSError, EOFError, zlib.error):
        raise Unreadable("The gzip file is damaged or cut short.") from None
    if len(unpacked) > MAX_UNPACKED_MIB * MEBIBYTE:
        raise Unreadable(f"The file unpacks to more than the limit of {MAX_UNPACKED_MIB} MiB.")
    return unpacked
