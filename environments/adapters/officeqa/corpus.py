"""Documents as numbered lines, and a search of their passages with SQLite's BM25."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from environments.episodes import EnvironmentFailure
from runs.protocol.text import digest_of

PASSAGE_LINES = 20
# A longer line is broken, so that every part of it can be read within the limit of a result.
LINE_CHARACTERS = 2000
QUERY_WORDS = 32
_WORD = re.compile(r"[^\W_]+")


class Passage(NamedTuple):
    document: str
    # Counted from 1.
    first_line: int


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.lower())


class Corpus:
    def __init__(self, paths: list[Path]) -> None:
        self._paths = {path.stem: path for path in sorted(paths)}
        self._passages: list[Passage] = []

    @property
    def names(self) -> list[str]:
        return list(self._paths)

    def digest(self) -> str:
        return digest_of({name: hashlib.sha256(_content(path)).hexdigest() for name, path in self._paths.items()})

    def lines(self, name: str) -> list[str]:
        return _lines(self._paths[name])

    def search(self, query: str, within: str, most: int) -> list[Passage]:
        """The passages that have any of the words, best first, from the documents whose names hold `within`."""
        terms = " OR ".join(f'"{word}"' for word in words_of(query)[:QUERY_WORDS])
        ranked = "SELECT rowid FROM passages WHERE passages MATCH ? ORDER BY rank, rowid"
        found: list[Passage] = []
        for (row,) in self._index.execute(ranked, [terms]) if terms else ():
            if within in self._passages[row].document:
                found.append(self._passages[row])
                if len(found) == most:
                    break
        return found

    @cached_property
    def _index(self) -> sqlite3.Connection:
        """It keeps no copy of the text."""
        index = sqlite3.connect(":memory:")
        index.execute("CREATE VIRTUAL TABLE passages USING fts5(text, content='')")
        with index:
            index.executemany("INSERT INTO passages (rowid, text) VALUES (?, ?)", enumerate(self._cut()))
        return index

    def _cut(self) -> Iterator[str]:
        self._passages.clear()
        for name in self._paths:
            lines = self.lines(name)
            for first in range(0, len(lines), PASSAGE_LINES):
                self._passages.append(Passage(name, first + 1))
                # The name has the year, which a table often lacks.
                yield "\n".join((name, *lines[first : first + PASSAGE_LINES]))


def _content(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        advice = "The folder must hold the files, and not links to them: download with --local-dir."
        raise EnvironmentFailure(f"{path.name} cannot be read: {error.strerror}. {advice}") from None
    if content.startswith(b"version https://git-lfs"):
        raise EnvironmentFailure(f"{path.name} is a Git LFS pointer, and not the document that it points to.")
    return content


@lru_cache(maxsize=32)
def _lines(path: Path) -> list[str]:
    try:
        content = _content(path)
        text = content.decode(json.detect_encoding(content))
        if path.suffix == ".json":
            elements = json.loads(text)["document"]["elements"]
            text = "\n\n".join(each["content"] for each in elements if each.get("content")).replace("</tr>", "</tr>\n")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise EnvironmentFailure(f"{path.name} is not one of OfficeQA's parsed documents: {error!s:.200}.") from None
    step = LINE_CHARACTERS
    return [line[at : at + step] for line in text.splitlines() for at in range(0, len(line) or 1, step)]
