"""OfficeQA's questions, from the operator's download. The model finds what it needs with `search` and `read`."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from pydantic import Field

from environments.adapters.base import refuse_grader
from environments.adapters.officeqa import ADAPTER, BENCHMARKS, OfficeQASettings
from environments.adapters.officeqa.corpus import PASSAGE_LINES, Corpus, Passage, words_of
from environments.adapters.officeqa.scoring import CLOSING, MAX_CHARACTERS, OPENING, final_answer, is_right
from environments.adapters.tools import Call, ToolEpisode
from environments.episodes import (
    Environment,
    EnvironmentFailure,
    Judgement,
    Player,
    Reply,
    Split,
    Task,
    Traits,
    script,
)
from environments.graders import Grader
from environments.graders.reading import without_thinking
from runs.protocol.vocabulary import Outcome

RESULTS, SHOWN_LINES, SHOWN_CHARACTERS = 8, 2, 200
READ_CHARACTERS = 6000
# The first search builds the index.
TIMEOUT_SECONDS = 900
HOW = f"Find the figures with search and read. Then put only the answer, on one line, between {OPENING} and {CLOSING}."


class Search(Call):
    """Finds the passages of the documents that best match some words."""

    name = "search"
    query: str
    document: str = Field("", description="Only documents whose names hold this, such as a year.")


class Read(Call):
    """Shows a document from a line on."""

    name = "read"
    document: str
    line: int = Field(1, ge=1)


class DocumentsEpisode(ToolEpisode):
    calls = (Search, Read)

    def __init__(self, task: Task, corpus: Corpus, tolerance: float) -> None:
        super().__init__(task)
        self._corpus, self._tolerance = corpus, tolerance

    def run(self, call: Search | Read) -> str:
        name = call.document.removesuffix(".txt").removesuffix(".json")
        if isinstance(call, Read):
            return self._read(name, call.line)
        found = self._corpus.search(call.query, name, RESULTS)
        return "\n\n".join(self._excerpt(passage, call.query) for passage in found) or "Nothing was found."

    def judge(self, answer: Reply) -> Judgement:
        given = final_answer(without_thinking(answer.text))
        passed = is_right(self.task.expected, given, self._tolerance)
        reason = f"By OfficeQA's rule it is {'right' if passed else 'wrong'}, at a tolerance of {self._tolerance:.2%}."
        outcome = Outcome.PASSED if passed else Outcome.FAILED
        return Judgement(outcome, float(passed), given[-2 * MAX_CHARACTERS :] or None, reason)

    def _excerpt(self, passage: Passage, query: str) -> str:
        """The lines that have most of the words."""
        name, first = passage
        wanted = set(words_of(query))
        lines = enumerate(self._corpus.lines(name)[first - 1 : first - 1 + PASSAGE_LINES], first)
        best = sorted(lines, key=lambda line: -len(wanted.intersection(words_of(line[1]))))[:SHOWN_LINES]
        return "\n".join((name, *(f"{number}: {text[:SHOWN_CHARACTERS]}" for number, text in sorted(best) if text)))

    def _read(self, name: str, first: int) -> str:
        if name not in self._corpus.names:
            return f"There is no such document. Search gives their names, such as {self._corpus.names[0]}."
        lines, shown = self._corpus.lines(name), ""
        for number, text in enumerate(lines[first - 1 :], first):
            if len(shown) + len(text) > READ_CHARACTERS:
                return f"{shown}[It goes on at line {number}, of {len(lines)}.]"
            shown += f"{number}: {text}\n"
        return f"{shown}[It ends at line {len(lines)}.]"


class OfficeQA(Environment):
    @classmethod
    def declare(cls, name: str, settings: dict[str, Any]) -> Traits:
        OfficeQASettings.read(settings)
        return Traits(deterministic=True, timeout_seconds=TIMEOUT_SECONDS)

    def __init__(self, name: str, settings: dict[str, Any], grader: Grader | None) -> None:
        refuse_grader(grader, "OfficeQA")
        if problem := ADAPTER.problem(name, settings):
            raise EnvironmentFailure(problem)
        self._tolerance = OfficeQASettings.read(settings).tolerance
        folder, benchmark = ADAPTER.data_folder(), BENCHMARKS[name]
        self._rows = _questions(folder / benchmark.table)
        self._corpus = Corpus(list(folder.glob(benchmark.documents)))
        # A question whose documents are missing would count against the model.
        sources = {Path(file).stem for row in self._rows for file in row["source_files"].replace(";", " ").split()}
        if missing := sources - set(self._corpus.names):
            raise EnvironmentFailure(
                f"The folder officeqa lacks {len(missing):,} of the documents that the questions need, such as "
                f"{min(missing)}. Download {benchmark.documents}."
            )
        # The same question is another task among other documents.
        self._state = f"documents {self._corpus.digest()[:16]}"

    def tasks(self, seed: int) -> Iterator[Task]:
        for row in Random(seed).sample(self._rows, len(self._rows)):
            yield Task(f"{row['question']}\n\n{HOW}", row["answer"], state=self._state, split=Split.HELD_OUT)

    def episode(self, task: Task) -> DocumentsEpisode:
        return DocumentsEpisode(task, self._corpus, self._tolerance)

    def solution(self, task: Task) -> Player | None:
        """The rule fails a reference that is long or has several lines, though a shorter form of it may pass."""
        return script(f"{OPENING}{task.expected}{CLOSING}") if is_right(task.expected, task.expected, 0) else None


def _questions(path: Path) -> list[dict[str, str]]:
    columns = ("question", "answer", "source_files")
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        rows = list(csv.DictReader(io.StringIO(text, newline=None), strict=True))
    except OSError as error:
        raise EnvironmentFailure(f"{path.name} cannot be read from the folder officeqa: {error.strerror}.") from None
    except (ValueError, csv.Error) as error:
        raise EnvironmentFailure(f"{path.name} is not CSV in UTF-8: {error}. Download it again.") from None
    if not rows or set(columns) - rows[0].keys():
        raise EnvironmentFailure(f"{path.name} must have the columns {', '.join(columns)}, with commas between them.")
    for number, row in enumerate(rows, 2):
        if None in row or not all((row[column] or "").strip() for column in columns):
            raise EnvironmentFailure(
                f"Row {number} of {path.name} lacks one of {', '.join(columns)}, or has more cells."
            )
    return [{column: row[column].strip() for column in columns} for row in rows]
