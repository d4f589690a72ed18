"""Excel workbooks. A cell is read as the text that its author saw."""

import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries

from environments.task_sets.limits import MAX_CELLS, MAX_ROWS, MAX_UNPACKED_MIB, MEBIBYTE
from environments.task_sets.names import split_named
from environments.task_sets.options import Options
from environments.task_sets.readers.grid import SAMPLE_LINES, Line, filled, header_in, headings_in, records
from environments.task_sets.readers.number_formats import shown
from environments.task_sets.table import Table, Unreadable, quoted

MAX_SHEETS = 200
# Real workbooks pack to a tenth or so.
MAX_PACKING = 200
_MERGE = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')

warnings.filterwarnings("ignore", module="openpyxl")


def read_workbook(content: bytes, options: Options, notes: list[str]) -> list[Table]:
    with _as_unreadable():
        _check_archive(content)
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    sheets = {sheet.title: sheet for sheet in book.worksheets[:MAX_SHEETS]}
    chosen = _chosen(sheets, options.sheet)
    if others := [title for title in sheets if title not in chosen]:
        notes.append(f"Read: {', '.join(map(quoted, chosen))}. Left out: {', '.join(map(quoted, others))}.")
    return [
        Table(
            records(_lines(sheets[title]), options.header_row, notes),
            part=title if len(sheets) > 1 else None,
            split=split_named(title),
            delimiter="",
            sheets=list(sheets),
            notes=notes,
        )
        for title in chosen
    ]


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise Unreadable(f"The workbook is damaged or cut short ({type(error).__name__}). Save it again.") from None


def _check_archive(content: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise Unreadable("This is a zip archive, but not an .xlsx workbook. Unpack it, or save it as .xlsx or CSV.")
        # zipfile never reads past the size that a member declares.
        unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > min(MAX_UNPACKED_MIB * MEBIBYTE, max(len(content) * MAX_PACKING, 32 * MEBIBYTE)):
        limit = f"{MAX_UNPACKED_MIB} MiB, or {MAX_PACKING} times its size"
        raise Unreadable(f"The workbook unpacks to {unpacked // MEBIBYTE:,} MiB. The limit is {limit}. Save it as CSV.")


def _chosen(sheets: dict[str, Any], wanted: str | None) -> list[str]:
    if wanted:
        if titles := [title for title in sheets if title.strip().casefold() == wanted.strip().casefold()]:
            return titles
        raise Unreadable(
            f"There is no sheet {quoted(wanted)}. There are {', '.join(map(quoted, sheets))}.", "sheet", sheets
        )
    visible = {title: sheet for title, sheet in sheets.items() if sheet.sheet_state == "visible"}
    samples = {title: list(islice(_lines(sheet), SAMPLE_LINES)) for title, sheet in visible.items()}
    ranks = {title: (headings_in(header_in(lines)[1]), len(lines)) for title, lines in samples.items() if lines}
    splits = [title for title in ranks if split_named(title)]
    if len({split_named(title) for title in splits}) > 1:
        return splits
    candidates = [title for title, (headings, _) in ranks.items() if headings > 1]
    if len(candidates) > 1:
        raise Unreadable(
            f"Several sheets hold tasks: {', '.join(map(quoted, candidates))}. Choose one.", "sheet", sheets
        )
    return [max(ranks, key=ranks.__getitem__)] if ranks else []


def _lines(sheet: Any) -> Iterator[Line]:
    return filled(_grid(sheet))


def _grid(sheet: Any) -> Iterator[list[str]]:
    cells = characters = 0
    with _as_unreadable():
        # Many programs write a wrong size, which would cut the sheet short.
        sheet.reset_dimensions()
        for number, texts in enumerate(_unmerged(sheet)):
            cells, characters = cells + len(texts), characters + sum(map(len, texts))
            if cells > MAX_CELLS or number > 2 * MAX_ROWS or characters > MAX_UNPACKED_MIB * MEBIBYTE:
                limits = f"{MAX_ROWS:,} rows, {MAX_CELLS:,} cells or {MAX_UNPACKED_MIB} MiB of text"
                raise Unreadable(f"The sheet has more than {limits}.")
            yield texts


def _unmerged(sheet: Any) -> Iterator[list[str]]:
    """A cell that is merged down over several rows belongs to each of them, and the file has it in the first alone."""
    merges = _merges(sheet)
    # By column, the text of the merged cell and its last row.
    spanning: dict[int, tuple[str, int]] = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        texts = ["" if cell.value is None else shown(cell.value, cell.number_format or "") for cell in row]
        if any(texts):
            spanning = {column: span for column, span in spanning.items() if number <= span[1]}
            for column, (text, _) in spanning.items():
                texts += [""] * (column + 1 - len(texts))
                texts[column] = text
            spanning |= {column: (texts[column], last) for column, last in merges[number] if column < len(texts)}
        yield texts


def _merges(sheet: Any) -> defaultdict[int, list[tuple[int, int]]]:
    """By its first row, each merged cell's column and last row. openpyxl skips these when it streams."""
    with sheet._get_source() as source:
        references = _MERGE.findall(source.read())
    merges = defaultdict(list)
    for column, first, _, last in (range_boundaries(reference.decode()) for reference in references):
        merges[first].append((column - 1, last))
    return merges
