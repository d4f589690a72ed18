"""Excel workbooks. A cell is read as the text that its author saw, without losing digits that were hidden."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from fractions import Fraction
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from environments.task_sets.cells import number_text, text_of
from environments.task_sets.limits import MAX_CELLS, MAX_ROWS, MAX_UNPACKED_MIB, MEBIBYTE
from environments.task_sets.names import split_named
from environments.task_sets.options import Options
from environments.task_sets.readers.grid import SAMPLE_LINES, Line, filled, header_in, headings_in, records
from environments.task_sets.table import Table, Unreadable, quoted

MAX_SHEETS = 200
# Real workbooks pack to a tenth or so.
MAX_PACKING = 200
# Stands for a date that is shown without its year, which is what Excel makes of a typed 1/2 or 3-4.
PARTIAL_DATE = "#DATE!"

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
            split=split_named(title) if len(chosen) > 1 else None,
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
        for number, row in enumerate(sheet.iter_rows()):
            texts = ["" if cell.value is None else _shown(cell.value, cell.number_format or "") for cell in row]
            cells, characters = cells + len(texts), characters + sum(map(len, texts))
            if cells > MAX_CELLS or number > 2 * MAX_ROWS or characters > MAX_UNPACKED_MIB * MEBIBYTE:
                limits = f"{MAX_ROWS:,} rows, {MAX_CELLS:,} cells or {MAX_UNPACKED_MIB} MiB of text"
                raise Unreadable(f"The sheet has more than {limits}.")
            yield texts


def _shown(value: Any, number_format: str) -> str:
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, date) and "y" not in number_format.lower():
        return PARTIAL_DATE
    if isinstance(value, bool) or not isinstance(value, int | float):
        return text_of(value)
    form = re.sub(r'"[^"]*"|\[[^]]*]|[\\_*].', "", number_format).partition(";")[0]
    if over := re.search(r"\?/(\?+)", form):
        return str(Fraction(value).limit_denominator(10 ** len(over[1])))
    return f"{_padded(value * 100, form)}%" if "%" in form else _padded(value, form)


def _padded(value: float, form: str) -> str:
    """With the zeros that the format shows, as in 007 and 2.50."""
    # Excel keeps fifteen digits, so 0.1 + 0.2 is 0.3.
    text = str(value) if isinstance(value, int) else number_text(float(f"{value:.15g}"))
    zeros = re.search(r"(0+)(?:\.(0+))?", form)
    if not zeros or "e" in (form + text).lower():
        return text
    whole, _, fraction = text.removeprefix("-").partition(".")
    fraction = fraction.ljust(len(zeros[2] or ""), "0")
    return f"{'-' * (value < 0)}{whole.zfill(len(zeros[1]))}{'.' * bool(fraction)}{fraction}"
