"""JSON Lines, and the shapes in which JSON holds a table."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from environments.task_sets.names import HEADINGS, split_named
from environments.task_sets.table import BadRow, Cells, Table, Unreadable, column_key

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,\ufeff]*")


def read_json(text: str, notes: list[str]) -> list[Table]:
    try:
        document = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("{") and _has_several(text, error):
            return [Table(_lines(text), unit="Line", notes=notes)]
        raise Unreadable(f"The file is not JSON: {_cause(error, with_line=True)}.") from None
    if isinstance(document, list):
        return [Table(_items(document), unit="Item", notes=notes)]
    return _tables_in(document, notes)


def _has_several(text: str, error: Exception) -> bool:
    return getattr(error, "msg", "") == "Extra data" or bool(re.search(r"[\r\n]\{", text))


def _tables_in(document: dict[str, Any], notes: list[str]) -> list[Table]:
    values = list(document.values())
    if {"columns", "data"} <= document.keys() and _all(list, document["data"]) and _all(str, document["columns"]):
        # Rows as lists, which pandas calls "split".
        rows = [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    elif not HEADINGS & {column_key(key) for key, value in document.items() if not _holds_tasks(value)}:
        if lists := {key: value for key, value in document.items() if _all(dict, value)}:
            return _named_tables(lists, notes)
        rows = values if _all(dict, values) else [document]
    elif _all(dict, values):
        rows = [{name: column.get(index) for name, column in document.items()} for index in values[0]]
    elif _all(list, values) and len(set(map(len, values))) == 1 and len(values) > 1:
        rows = [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    else:
        rows = [document]
    return [Table(_items(rows), unit="Item", notes=notes)]


def _holds_tasks(value: Any) -> bool:
    """As {"questions": [{...}]} does, and {"messages": [{...}]} does not."""
    return _all(dict, value) and not {"role", "from"} & value[0].keys()


def _named_tables(lists: dict[str, list[Any]], notes: list[str]) -> list[Table]:
    if len(lists) > 1 and not all(map(split_named, lists)):
        longest = max(lists, key=lambda key: len(lists[key]))
        notes.append(f"The file has several lists. The longest was read: {longest[:60]}.")
        lists = {longest: lists[longest]}
    return [
        Table(_items(rows), "Item", key if len(lists) > 1 else None, split_named(key), notes=notes)
        for key, rows in lists.items()
    ]


def _all(kind: type, values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _items(values: Iterable[Any]) -> Iterator[tuple[int, Cells]]:
    return ((number, _cells(value)) for number, value in enumerate(values, 1))


def _lines(text: str) -> Iterator[tuple[int, Cells]]:
    """An object may run over several lines, as jq prints it, if the next one starts at the left edge."""
    number = 1
    for piece in re.split(r"\n(?=\ufeff?\{)", re.sub(r"\r\n?", "\n", text)):
        yield from _values(piece, number)
        number += piece.count("\n") + 1


def _values(piece: str, number: int) -> Iterator[tuple[int, Cells]]:
    position = counted = 0
    while (position := _BETWEEN.match(piece, position).end()) < len(piece):  # type: ignore[union-attr]
        number, counted = number + piece.count("\n", counted, position), position
        try:
            value, position = _DECODER.raw_decode(piece, position)
        except (ValueError, RecursionError) as error:
            yield number, BadRow(f"is not JSON: {_cause(error)}")
            return
        yield number, _cells(value)


def _cells(value: Any) -> Cells:
    if isinstance(value, dict):
        cells = {column_key(key): item for key, item in value.items()}
        return cells if len(cells) == len(value) else BadRow("has two keys that differ only in case or punctuation")
    if _all(dict, value) and "role" in value[0]:
        return {"messages": value}
    return BadRow('is not an object, such as {"question": "…", "answer": "…"}')


def _cause(error: Exception, with_line: bool = False) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
    place = f"line {error.lineno:,}, column {error.colno:,}" if with_line else f"column {error.colno:,}"
    return f"{error.msg[0].lower()}{error.msg[1:].removesuffix(' at')} at {place}"
