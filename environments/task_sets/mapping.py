"""Settles which column is what, from the options and a sample of the rows."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from environments.task_sets import names
from environments.task_sets.cells import text_of
from environments.task_sets.choices import choices_in, form_of
from environments.task_sets.conversations import conversation_in
from environments.task_sets.limits import MAX_COLUMNS
from environments.task_sets.options import Options
from environments.task_sets.table import BadRow, Unreadable, column_key, quoted

Row = dict[str, Any]
GSM8K_MARK = "####"


def columns_in(sample: Iterable[Row]) -> list[str]:
    """With the fields of objects, such as reward_model.ground_truth."""
    found: dict[str, None] = {}
    for row in sample:
        for key, value in row.items():
            inner = [f"{key}.{column_key(name)}" for name in value] if isinstance(value, dict) else []
            found |= dict.fromkeys([key, *inner])
    return list(found)[: 2 * MAX_COLUMNS]


def cell(row: Row, column: str) -> Any:
    key, _, inner = column.partition(".")
    value = row.get(key)
    if not inner:
        return value
    fields = value.items() if isinstance(value, dict) else ()
    return next((item for name, item in fields if column_key(name) == inner), None)


def guessed(options: Options, sample: list[Row]) -> Options:
    """The options with every column that could be found. One that could not stays None."""
    columns = columns_in(sample)
    chosen = _given(options, columns)

    def settle(role: str, guess: Any) -> None:
        chosen.setdefault(role, guess)
        taken = chosen[role] if isinstance(chosen[role], list) else [chosen[role]]
        free[:] = [column for column in free if column not in taken]

    free = list(columns)
    for role in list(chosen):
        settle(role, None)
    settle("split", next((name for name in names.SPLIT if name in free and _holds_splits(sample, name)), ""))
    settle("system", _first(names.SYSTEM, free) or "")
    settle("choices", _choices(free, sample))
    settle("prompt", _prompt(free))
    settle("answer", _answer(free, chosen["prompt"], sample))
    settle("solution", _first(names.SOLUTION, free) or "")
    answers = [text for row in sample if chosen["answer"] and (text := _text(row, chosen["answer"]))]
    if options.answer_after is None:
        is_marked = answers and sum(GSM8K_MARK in text for text in answers) > 0.9 * len(answers)
        chosen["answer_after"] = GSM8K_MARK if is_marked else ""
    return options.model_copy(update=chosen)


def completed(mapping: Options, options: Options, sample: list[Row]) -> Options:
    """Refuses what `guessed` left open, or had no right to guess."""
    columns = columns_in(sample)
    there = f"The columns are {', '.join(columns[:30])}."
    if not mapping.prompt:
        raise Unreadable(f"No column is named like a prompt. Say which one holds it. {there}", "prompt")
    if mapping.answer is None:
        raise Unreadable(f"No column is named like an answer. Say which one holds it, or none. {there}", "answer")
    for role, column in (("prompt", mapping.prompt[-1]), ("answer", mapping.answer)):
        if getattr(options, role) is None and f"{column}__2" in columns:
            raise Unreadable(f"Two columns are named {column}. Choose {column} or {column}__2 as the {role}.", role)
    if not (mapping.choices and mapping.answer) or mapping.answer_form:
        return mapping
    examples = []
    for row in sample:
        with suppress(BadRow, RecursionError):
            examples.append((_text(row, mapping.answer), choices_in([cell(row, name) for name in mapping.choices])))
    return mapping.model_copy(update={"answer_form": form_of(examples)})


def _given(options: Options, columns: list[str]) -> dict[str, Any]:
    def find(name: str, role: str) -> str:
        spellings = (name, column_key(name), ".".join(map(column_key, name.split("."))))
        if name and not any(spelling in columns for spelling in spellings):
            raise Unreadable(f"There is no column {quoted(name)}. The columns are {', '.join(columns[:30])}.", role)
        return _first(spellings, columns) or ""

    roles = options.model_dump(
        include={"prompt", "answer", "system", "solution", "choices", "split"}, exclude_none=True
    )
    return {
        role: [find(name, role) for name in given if name] if isinstance(given, list) else find(given, role)
        for role, given in roles.items()
    }


def _first(wanted: Iterable[str], columns: list[str]) -> str | None:
    return next((name for name in wanted if name in columns), None)


def _like(wanted: tuple[str, ...], columns: list[str]) -> str | None:
    """By its name, or else by one word of it, as in "Question (English)"."""
    partly = [name for name in columns if set(wanted[:4]) & set(name.split("_")) and not name.endswith(names.ABOUT)]
    return _first(wanted, columns) or (partly[0] if len(partly) == 1 else None)


def _text(row: Row, column: str) -> str:
    with suppress(RecursionError):
        return text_of(cell(row, column))
    return ""


def _holds_splits(sample: list[Row], column: str) -> bool:
    return any(names.split_named(_text(row, column)) for row in sample)


def _choices(columns: list[str], sample: list[Row]) -> list[str]:
    if listing := _first(names.CHOICES, columns):
        with suppress(BadRow, RecursionError):
            choices_in([cell(sample[0], listing)])
            return [listing]
    for prefix in names.CHOICE_PREFIXES:
        for labels in (ascii_lowercase, "123456789") if prefix else (ascii_lowercase,):
            found = list(takewhile(columns.__contains__, (prefix + label for label in labels)))
            # Columns a and b alone are more often the terms of a sum.
            if len(found) > (1 if prefix else 2) and _answers_are_choices(sample[0], found, columns):
                return found
    return []


def _answers_are_choices(row: Row, choices: list[str], columns: list[str]) -> bool:
    answer = _text(row, _like(names.ANSWER, [name for name in columns if name not in choices]) or "").strip("(). ")
    return len(answer) == 1 or answer in [_text(row, name) for name in choices]


def _prompt(columns: list[str]) -> list[str] | None:
    if messages := _first(names.MESSAGES, columns):
        return [messages]
    main = _like(names.PROMPT, columns)
    if main is None:
        return [name for name in columns if name not in names.ANSWER][:1] if len(columns) <= 2 else None
    if main == "instruction" and "input" in columns:
        return [main, "input"]
    context = _first(names.CONTEXT, columns) if main != "prompt" else None
    return [context, main] if context else [main]


def _answer(columns: list[str], prompt: list[str] | None, sample: list[Row]) -> str | None:
    if named := _like(names.ANSWER, columns):
        return named
    with suppress(BadRow):
        if prompt and conversation_in(cell(sample[0], prompt[0])):
            return ""
    if len(columns) == 1 and not (columns[0] in ("id", "uid", "index") or columns[0].endswith("_id")):
        return columns[0]
    return None if columns else ""
