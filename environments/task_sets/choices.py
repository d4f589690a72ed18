"""Multiple choice: the choices join the prompt with letters, and the answer becomes its letter."""

from string import ascii_uppercase
from typing import Any

from environments.task_sets.cells import text_of
from environments.task_sets.conversations import structure_in
from environments.task_sets.options import AnswerForm
from environments.task_sets.table import BadRow, Unreadable, quoted

# Each choice's text, by the label that the file gives it.
Choices = dict[str, str]
FORMS: dict[AnswerForm, str] = {
    "letter": "its letter",
    "text": "its text",
    "from_0": "its place, counted from 0",
    "from_1": "its place, counted from 1",
}


def choices_in(cells: list[Any]) -> Choices:
    found = structure_in(cells[0]) if len(cells) == 1 else cells
    if isinstance(found, dict) and isinstance(found.get("text"), list) and isinstance(found.get("label"), list):
        found = dict(zip(map(text_of, found["label"]), found["text"], strict=False))
    if isinstance(found, list | dict) and len(found) > len(ascii_uppercase):
        raise BadRow(f"has {len(found)} choices, and there are {len(ascii_uppercase)} letters")
    if isinstance(found, list):
        found = dict(zip(ascii_uppercase, found, strict=False))
    texts = {str(label).upper(): text_of(text) for label, text in found.items()} if isinstance(found, dict) else {}
    while texts and not next(reversed(texts.values())):
        texts.popitem()
    if len(texts) < 2 or not all(texts.values()):
        raise BadRow("needs two or more choices, with no empty one among them")
    return texts


def listed(choices: Choices) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, choices.values(), strict=False))


def letter_of(answer: str, choices: Choices, form: AnswerForm) -> str:
    if (place := _place(answer, choices, form)) is None:
        raise BadRow(f"has the answer {quoted(answer)}, which does not name a choice by {FORMS[form]}")
    return ascii_uppercase[place]


def form_of(examples: list[tuple[str, Choices]]) -> AnswerForm:
    """The one that fits the most rows. Where two fit as well and disagree, only the author can say."""
    places = {form: [_place(answer, choices, form) for answer, choices in examples] for form in FORMS}
    fits = {form: sum(place is not None for place in found) for form, found in places.items()}
    best, *tied = [form for form in FORMS if fits[form] == max(fits.values())]
    if best != "letter" and (rival := next((form for form in tied if places[form] != places[best]), None)):
        question = (
            f"An answer such as {quoted(examples[0][0])} could name a choice by {FORMS[best]} or by {FORMS[rival]}"
        )
        raise Unreadable(f"{question}. Say which: {best} or {rival}.", "answer_form")
    return best


def _place(answer: str, choices: Choices, form: AnswerForm) -> int | None:
    names = {
        "letter": list(choices),
        "text": [text.upper() for text in choices.values()],
        "from_0": [str(place) for place in range(len(choices))],
        "from_1": [str(place + 1) for place in range(len(choices))],
    }[form]
    name = answer.upper().strip("(). ") if form == "letter" else answer.upper()
    return names.index(name) if name in names else None
