"""What every reader gives: numbered rows of named cells."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from environments.episodes import Split


class Unreadable(Exception):
    """Nothing can be imported. `option` is the one that could put it right."""

    def __init__(self, message: str, option: str | None = None, sheets: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.option = option
        self.sheets = list(sheets)


class BadRow(Exception):
    """One row cannot be a task. The message follows "Row 7". `option` would make a task of it."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


# A reader gives a BadRow in place of the cells that it could not read.
Cells = dict[str, Any] | BadRow


@dataclass
class Table:
    rows: Iterator[tuple[int, Cells]]
    # What a row is called in this format.
    unit: str = "Row"
    # The sheet, or the key, where a file has several tables.
    part: str | None = None
    split: Split | None = None
    # Empty for a workbook, and None where the file is no spreadsheet.
    delimiter: str | None = None
    # Every sheet that could have been chosen.
    sheets: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def column_key(name: object) -> str:
    """Whatever its case and spacing, a column has one name, and a keyword argument can name it."""
    return re.sub(r"\W+", "_", str(name)).strip("_").casefold()


def quoted(value: object, most: int = 60) -> str:
    text = " ".join(str(value)[: most * 2].split())
    return f"“{text[:most]}…”" if len(text) > most else f"“{text}”"
