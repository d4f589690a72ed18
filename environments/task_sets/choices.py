"""Multiple choice: the choices join the prompt with letters, and the answer becomes its letter."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from environments.task_sets import names
from environments.task_sets.options import AnswerForm
from environments.task_sets.table import BadRow, Row, Unreadable, cell, column_key, quoted, structure_in, text_of

FORMS: dict[AnswerForm, str] = {
    "letter": "its letter",
    "text": "its text",
    "from_0": "its place, counted from 0",
    "from_1": "its place, counted from 1",
}
_LABEL_KEYS = ("label", "labels", "key", "letter", "id")
_TEXT_KEYS = ("text", "choices", "value", "content", "option", "choice", "answer")
_MARK_KEYS = ("is_correct", "iscorrect", "correct", "labels", "score")
_LABELLED = re.compile(r"\(?([A-Za-z])(?: ?\)|[.:] |[．、：])\s*(.+)|\(?(\d)(?:\)|\. )\s*(.+)", re.DOTALL)
_LABEL_IN_TEXT = re.compile(r"(?:^|[,;]?(?<!\s)\s++)(?=\(?([A-Za-z])(?: ?\)|[.:] ))")
_NAMED = re.compile(r"(?:(?:option|choice|answer)[ _]?)?[(\[]?(\w+)[)\].]*", re.IGNORECASE)
_LOOKS_BACK = re.compile(r"\bof (?:the above|these)\W*$", re.IGNORECASE)


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    # What the file calls each one: its letter or label, and the name of its column if it has one of its own.
    labels: list[str]
    columns: tuple[str, ...] = ()
    # The right one's text, where the choices themselves mark it.
    marked: str = ""

    def __post_init__(self) -> None:
        if len(self.texts) > len(ascii_uppercase):
            raise BadRow(f"has {len(self.texts)} choices, and there are {len(ascii_uppercase)} letters")
        if len(self.texts) < 2 or not all(self.texts):
            raise BadRow("needs two or more choices, with no empty one among them")

    def listed(self) -> str:
        return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))

    def letter_of(self, answer: str, form: AnswerForm) -> str:
        if (place := self.place_of(answer, form)) is None:
            raise BadRow(f"has the answer {quoted(answer)}, which does not name one choice by {FORMS[form]}")
        return ascii_uppercase[place]

    def place_of(self, answer: str, form: AnswerForm) -> int | None:
        if form == "text":
            return self._place_of_text(answer)
        name = found[1].upper() if (found := _NAMED.fullmatch(answer)) else ""
        if form != "letter":
            return _only(str(place + (form == "from_1")) == name for place in range(len(self.texts)))
        if self.columns and not answer.isdigit() and column_key(answer) in self.columns:
            return self.columns.index(column_key(answer))
        label, text = _label_and_text(answer)
        pairs = zip(self.labels, self.texts, strict=True)
        return _only(own == name or (own, own_text) == (label, text) for own, own_text in pairs)

    def _place_of_text(self, answer: str) -> int | None:
        """Case decides only between choices that differ in nothing else, such as CO and Co."""
        if answer in self.texts:
            return _only(text == answer for text in self.texts)
        return _only(text.casefold().removesuffix(".") == answer.casefold().removesuffix(".") for text in self.texts)


def choices_in(row: Row, columns: list[str]) -> Choices:
    if len(columns) > 1:
        return _from_texts([cell(row, name) for name in columns], columns=columns)
    found = structure_in(cell(row, columns[0]))
    if isinstance(found, str):
        return _from_texts(_split(found.strip()))
    if isinstance(found, list) and found and all(isinstance(each, dict) for each in found):
        found = {key: [each.get(key) for each in found] for key in found[0]}
    if isinstance(found, dict):
        return _from_object(found)
    return _from_texts(found if isinstance(found, list) else [])


def shuffled_choices(right: str, wrong: Iterable[str], question: str) -> Choices:
    """Shuffled by a hash of the content, so that the order is the same at every import and gives nothing away."""

    def order(text: str) -> tuple[bool, bytes]:
        return bool(_LOOKS_BACK.search(text)), hashlib.sha256(f"{question}\0{text}".encode()).digest()

    wrong = set(filter(None, wrong))
    if right in wrong:
        raise BadRow(f"has {quoted(right)} both as its answer and as a wrong choice")
    texts = sorted({right, *wrong}, key=order)
    return Choices(texts, _letters(len(texts)))


def form_of(examples: list[tuple[str, Choices]]) -> AnswerForm:
    """The answer form that fits the most rows. Asks the user where two fit as well and disagree."""
    places = {form: [choices.place_of(answer, form) for answer, choices in examples] for form in FORMS}
    fits = {form: sum(place is not None for place in found) for form, found in places.items()}
    best, *tied = [form for form in FORMS if fits[form] == max(fits.values())]
    # The file's own labels outweigh counting, but choices such as the blood groups can read like labels.
    rivals = (form for form in tied if best != "letter" or form == "text")
    if rival := next((form for form in rivals if places[form] != places[best]), None):
        pairs = zip(examples, places[best], places[rival], strict=True)
        answer = next(answer for (answer, _), one, other in pairs if one != other)
        question = f"An answer such as {quoted(answer)} could name a choice by {FORMS[best]} or by {FORMS[rival]}"
        raise Unreadable(f"{question}. Say which: {best} or {rival}.", "answer_form")
    return best


def readable_choices(row: Row, columns: list[str]) -> Choices | None:
    with suppress(BadRow, RecursionError):
        return choices_in(row, columns)
    return None


def column_series(columns: list[str]) -> dict[str, list[str]]:
    """Columns such as option_a, option_b or ending0, ending1, by the word that they share."""
    endings: dict[str, dict[str, str]] = defaultdict(dict)
    for column in columns:
        if found := re.fullmatch(r"(.{0,40}?)_?(\d+|[a-z])(?:_text)?", column):
            endings[found[1]][found[2]] = column
    numbers = [str(number) for number in range(len(ascii_lowercase) + 1)]
    series = {}
    for word, by_ending in endings.items():
        run = max((list(takewhile(by_ending.get, each)) for each in (ascii_lowercase, numbers, numbers[1:])), key=len)
        # Columns a and b alone are more often the terms of a sum.
        if len(run) > (1 if word else 2):
            series[word] = [by_ending[ending] for ending in run]
    return series


def _from_object(found: dict[Any, Any]) -> Choices:
    fields = {column_key(key): value for key, value in found.items() if isinstance(value, list)}
    if not (key := names.first(_TEXT_KEYS, fields)):
        if _are_marks(list(found.values())) and not all(len(str(label)) == 1 for label in found):
            return _from_texts(list(found), marks=list(found.values()))
        return _from_texts(list(found.values()), list(found))
    texts = fields[key]
    beside = {name: value for name, value in fields.items() if len(value) == len(texts)}
    if marks := next((beside[name] for name in _MARK_KEYS if _are_marks(beside.get(name, []))), None):
        return _from_texts(texts, marks=marks)
    return _from_texts(texts, beside.get(names.first(_LABEL_KEYS, beside) or "", ()))


def _from_texts(
    values: list[Any], labels: Iterable[Any] = (), columns: Iterable[str] = (), marks: Iterable[Any] = ()
) -> Choices:
    texts = [text_of(value) for value in values]
    while texts and not texts[-1]:
        texts.pop()
    given = [text_of(label).upper() for label in labels] or _letters(len(texts))
    written = [_label_and_text(text) for text in texts]
    if [label for label, _ in written] in (_letters(len(texts)), [str(n + 1) for n in range(len(texts))]):
        texts = [text for _, text in written]
    right = [text for text, mark in zip(texts, marks, strict=False) if mark]
    return Choices(texts, given[: len(texts)], tuple(columns)[: len(texts)], right[0] if len(right) == 1 else "")


def _split(text: str) -> list[str]:
    """Choices that are written in one cell, as in "a) 1, b) 2" or "red | blue"."""
    labels: list[re.Match[str]] = []
    for label in _LABEL_IN_TEXT.finditer(text):
        if label[1].upper() == chr(ord("A") + len(labels)):
            labels.append(label)
    if len(labels) > 1 and labels[0].start() == 0:
        ends = [label.start() for label in labels[1:]] + [len(text)]
        return [text[label.end() : end] for label, end in zip(labels, ends, strict=True)]
    return text.split(next((mark for mark in ("\n", "|", ";") if mark in text), ", "))


def _label_and_text(text: str) -> tuple[str, str]:
    found = _LABELLED.fullmatch(text)
    return ((found[1] or found[3]).upper(), found[2] or found[4]) if found else ("", text)


def _letters(count: int) -> list[str]:
    return list(ascii_uppercase[:count])


def _are_marks(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, int | float) and value in (0, 1) for value in values)


def _only(matches: Iterable[bool]) -> int | None:
    places = [place for place, is_match in enumerate(matches) if is_match]
    return places[0] if len(places) == 1 else None
