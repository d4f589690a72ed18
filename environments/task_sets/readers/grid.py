"""Finds the table in a grid of text, as a spreadsheet or a delimited file has it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from statistics import median_low

from environments.task_sets.cells import clean
from environments.task_sets.limits import MAX_COLUMNS
from environments.task_sets.names import HEADINGS
from environments.task_sets.table import BadRow, Cells, Unreadable, column_key

Line = tuple[int, list[str]]
SAMPLE_LINES = 200
_LOOKS_LIKE_DATA = re.compile(r"[-+$]?[\d.,]+%?|.*[?=]|.{80,}", re.DOTALL)
_MARKDOWN_RULE = re.compile(r"[-:]{6,}")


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
