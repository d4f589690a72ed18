"""CSV and TSV, with any of the delimiters that spreadsheets write."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from environments.task_sets.limits import MAX_UNPACKED_MIB, MEBIBYTE
from environments.task_sets.options import Options
from environments.task_sets.readers.grid import SAMPLE_LINES, filled, header_in, headings_in, records
from environments.task_sets.table import Table, Unreadable

DELIMITERS = ",;\t|"
_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*(?:\r\n|\r|\n)', re.IGNORECASE)
# How a CSV file keeps Excel from dropping leading zeros.
_AS_TEXT = re.compile(r'="([^"]*)"')


def read_delimited(text: str, options: Options, notes: list[str]) -> Table:
    csv.field_size_limit(MAX_UNPACKED_MIB * MEBIBYTE)
    delimiter: str | None = options.delimiter
    if (hint := _HINT.match(text)) and hint[1] in DELIMITERS:
        # An empty line stays, so that rows keep their numbers.
        text, delimiter = "\n" + text[hint.end() :], delimiter or hint[1]
    delimiter = delimiter or max(DELIMITERS, key=lambda each: _fit(text[:MEBIBYTE], each))
    rows = ([_unwrapped(cell) for cell in row] for row in _rows(text, delimiter))
    return Table(records(filled(rows), options.header_row, notes, delimiter), delimiter=delimiter, notes=notes)


def _reader(text: str, delimiter: str, **dialect: Any) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, **dialect)


def _fit(text: str, delimiter: str) -> tuple[int, bool, float]:
    """A header of known names decides. Counting characters would be misled by the commas of prose."""
    sample = list(islice(filled(_reader(text, delimiter)), SAMPLE_LINES))
    if not sample:
        return 0, False, 0
    _, header = header_in(sample)
    return headings_in(header), len(header) > 1, sum(len(cells) == len(header) for _, cells in sample) / len(sample)


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    """Strictly, because a lenient reader lets one stray quote swallow the rows after it."""
    if _first_misquoted(text, delimiter) is None:
        return _reader(text, delimiter)
    unpadded = re.sub(rf'" +(?=[{re.escape(delimiter)}\r\n]|$)', '"', text)
    if (row := _first_misquoted(unpadded, delimiter)) is None:
        return _reader(unpadded, delimiter)
    if delimiter == "\t" and '""' not in text:
        # Most programs write TSV with no quoting at all.
        return _reader(text, delimiter, quoting=csv.QUOTE_NONE)
    advice = 'Put the whole cell in double quotes, and write each quote inside it as "".'
    raise Unreadable(f"Row {row:,} has a cell that opens with a quote and does not end with one. {advice}")


def _first_misquoted(text: str, delimiter: str) -> int | None:
    read = 0
    try:
        for _ in _reader(text, delimiter, strict=True):
            read += 1
    except csv.Error:
        return read + 1
    return None


def _unwrapped(cell: str) -> str:
    found = cell.startswith("=") and _AS_TEXT.fullmatch(cell)
    return found[1] if found else cell
