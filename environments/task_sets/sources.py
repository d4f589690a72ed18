"""The rows of one or more files, as one stream."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from environments.episodes import Split
from environments.task_sets.limits import MAX_FILES, MAX_FILES_MIB, MEBIBYTE
from environments.task_sets.names import split_named
from environments.task_sets.options import Options
from environments.task_sets.readers.formats import tables_in
from environments.task_sets.report import Report
from environments.task_sets.table import BadRow, Cells, Table, Unreadable, quoted


@dataclass(frozen=True)
class Source:
    name: str
    content: bytes
    split: Split | None = None


@dataclass(frozen=True, slots=True)
class SourceRow:
    # Such as "Row 7 of test.csv".
    place: str
    cells: Cells
    split: Split | None
    delimiter: str | None


def check_sizes(sizes: Sequence[int]) -> None:
    if len(sizes) > MAX_FILES:
        raise Unreadable(f"A task set is made from at most {MAX_FILES} files, and these are {len(sizes):,}.")
    if sum(sizes) > MAX_FILES_MIB * MEBIBYTE:
        raise Unreadable(
            f"This is {sum(sizes) / MEBIBYTE:,.0f} MiB. A task set is made from at most {MAX_FILES_MIB} MiB."
        )


def rows_of(sources: Sequence[Source], options: Options, report: Report, most: int | None) -> Iterator[SourceRow]:
    """With `most`, each table gives its share of that many."""
    for source, split in zip(sources, _splits(sources, options), strict=True):
        name = source.name if len(sources) > 1 else None
        try:
            tables = tables_in(source.content, options)
            for table in tables:
                share = most and max(most // len(sources) // len(tables), 1)
                # A name that tells a file's tables apart says more than the file's own.
                given = (table.split or split) if len(tables) > 1 else (split or table.split)
                yield from _table_rows(table, name, given, share)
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
    splits = [source.split or split_named(re.sub(r".*@[0-9a-f]+/", "", source.name)) for source in sources]
    if None in splits and {Split.HELD_OUT, Split.VALIDATION} & set(splits):
        unnamed = quoted(sources[splits.index(None)].name)
        advice = "Put train, validation or test in its name, or split by content."
        raise Unreadable(
            f"The other files' names give their splits, and {unnamed} does not. {advice}", "split_by_content"
        )
    return splits


def _table_rows(table: Table, name: str | None, split: Split | None, most: int | None) -> Iterator[SourceRow]:
    where = " in ".join(filter(None, (table.part and quoted(table.part), name)))
    for number, cells in islice(table.rows, most):
        if isinstance(cells, BadRow) or any(value not in (None, "") for value in cells.values()):
            place = f"{table.unit} {number:,}{' of ' * bool(where)}{where}"
            yield SourceRow(place, cells, split, table.delimiter)
