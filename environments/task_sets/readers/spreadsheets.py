"""Finds the header and rows in a grid of text, and reads CSV and TSV into such a grid."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from statistics import median_low
from typing import Any

from environments.task_sets.names import HEADINGS
from environments.task_sets.options import Options
from environments.task_sets.table import (
    MAX_COLUMNS,
    MAX_UNPACKED_MIB,
    MEBIBYTE,
    BadRow,
    Cells,
    Table,
    Unreadable,
    clean,
    column_key,
)

Line = tuple[int, list[str]]
SAMPLE_LINES = 200
_LOOKS_LIKE_DATA = re.compile(r"[-+$]?[\d.,]+%?|.*[?=]|.{80,}", re.DOTALL)
_MARKDOWN_RULE = re.compile(r"[-:]{6,}")

DELIMITERS = ",;\t|"
_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*(?:\r\n|\r|\n)', re.IGNORECASE)
# How a CSV file keeps Excel from dropping leading zeros.
_AS_TEXT = re.compile(r'="([^"]*)"')


def filled(rows: Iterable[list[str]], first: int = 1) -> Iterator[Line]:
    """Numbered, without empty rows and without the empty cells that end a row."""
    for number, row in enumerate(rows, first):
        cells = [clean(cell) if cell else "" for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def headings_in(cells: list[str]) -> int:
    return sum(len(cell) < 40 and column_key(cell) in HEADINGS for cell in cells)


def header_in(sample: list[Line]) -> Line:
    """The first of the lines that look most like a header. Titles and notes may be above it."""
    usual = Counter(_count(cells) for _, cells in sample[::-1]).most_common(1)[0][0]
    # A short title such as "Questions" is a known heading too, so width counts first.
    wide = [line for line in sample if _count(line[1]) >= min(usual, 2)]
    first_full = next(line for line in wide if _count(line[1]) >= usual)
    # Below the first full line, one known word may be data, such as the answer "text".
    named = [line for line in wide if headings_in(line[1]) > (line[0] > first_full[0])]
    return max(named, key=lambda line: (headings_in(line[1]), _count(line[1])), default=first_full)


def records(
    lines: Iterator[Line], header_row: int | None, notes: list[str], delimiter: str | None = None
) -> Iterator[tuple[int, Cells]]:
    sample = list(islice(lines, SAMPLE_LINES + (header_row or 0)))
    if not sample:
        return
    number, header = _header(sample, header_row, notes)
    keys = _keys(header, [cells for row, cells in sample if row > number])
    headed = {key for index, key in enumerate(keys) if key != _unnamed(index)}
    if sample[0][0] < number:
        notes.append(f"The header is row {number}. What is above it was left out.")
    for row, cells in chain(sample, lines):
        if row <= number or cells == header or (delimiter == "|" and _MARKDOWN_RULE.fullmatch("".join(cells))):
            continue
        if delimiter and len(cells) > len(keys):
            advice = f"Put a cell that holds {delimiter!r} in double quotes"
            yield row, BadRow(f"has {len(cells)} cells, and the header has {len(keys)}. {advice}")
        else:
            named = zip_longest(keys + [_unnamed(index) for index in range(len(keys), len(cells))], cells, fillvalue="")
            yield row, {key: cell for key, cell in named if key and (cell or key in headed)}


def _header(sample: list[Line], header_row: int | None, notes: list[str]) -> Line:
    if header_row:
        if line := next((line for line in sample if line[0] == header_row), None):
            return line
        raise Unreadable(f"Row {header_row} is empty, so it cannot be the header.", "header_row")
    number, cells = header_in(sample)
    if header_row is None and (headings_in(cells) or not _is_data(number, cells, sample)):
        if not headings_in(cells):
            notes.append(f"Row {number} was read as the header. If it is a task, set the header row to 0.")
        return number, cells
    if header_row is None:
        notes.append(f"Row {number} looks like a task and not a header, so the columns are numbered.")
    return 0, [""] * max(len(cells) for _, cells in sample)


def _is_data(number: int, cells: list[str], sample: list[Line]) -> bool:
    """By its look, or because it starts with the same two words as a row below it."""
    start = cells[0].split()[:2]
    below = (others[0].split()[:2] for row, others in sample if row > number and others != cells)
    return any(map(_LOOKS_LIKE_DATA.fullmatch, cells)) or (len(start) == 2 and start in below)


def _keys(header: list[str], below: list[list[str]]) -> list[str]:
    """Empty for the index that pandas writes. Any other column with no name is known by its number."""
    # One cell too many is an unquoted comma. Where most rows have it, the last column has no name.
    header = header + [""] * (median_low([len(cells) for cells in below] or [0]) - len(header))
    if len(header) > MAX_COLUMNS:
        raise Unreadable(f"The header has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}.")
    seen: Counter[str] = Counter()
    keys = []
    for index, name in enumerate(header):
        key = re.sub(r"^unnamed_\d+$", "", column_key(name)) or _unnamed(index)
        seen[key] += 1
        keys.append(f"{key}__{seen[key]}" if seen[key] > 1 else key)
    firsts = [cells[0] for cells in below if cells != header]
    counts = firsts in ([str(start + step) for step in range(len(firsts))] for start in (0, 1))
    if keys[0] == _unnamed(0) and any(header) and all(map(str.isdigit, firsts)) and (counts or headings_in(header) > 1):
        keys[0] = ""
    return keys


def _unnamed(index: int) -> str:
    return f"column_{index + 1}"


def _count(cells: list[str]) -> int:
    return sum(map(bool, cells))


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
