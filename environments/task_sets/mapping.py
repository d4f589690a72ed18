"""Maps columns to their roles (prompt, answer and so on), from the options and all the rows."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from environments.task_sets import names
from environments.task_sets.answers import list_meaning, listed_in, mark_in
from environments.task_sets.choices import FORMS, column_series, form_of, readable_choices
from environments.task_sets.conversations import is_conversation, last_reply
from environments.task_sets.media_cells import media_columns
from environments.task_sets.omissions import adds_to, holds_lists
from environments.task_sets.options import Options
from environments.task_sets.programs import test_columns, tools_column
from environments.task_sets.readers.archives import Attachments
from environments.task_sets.splitting import split_column
from environments.task_sets.table import (
    MAX_COLUMNS,
    Row,
    Unreadable,
    cell,
    column_key,
    is_filled,
    most,
    quoted,
    text_in,
)

# An object with more keys than this, over all rows, has data for its keys and not fields.
MAX_FIELDS = 100


def columns_in(rows: Iterable[Row]) -> list[str]:
    """Includes the fields of objects, such as reward_model.ground_truth."""
    fields: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        for key, value in row.items():
            if len(known := fields[key]) <= MAX_FIELDS and isinstance(value, dict):
                known |= dict.fromkeys(value)
    if len(fields) > MAX_COLUMNS:
        raise Unreadable(f"The rows have {len(fields):,} different keys, and the limit is {MAX_COLUMNS:,}.")
    columns = []
    for key, known in fields.items():
        columns += [key, *(f"{key}.{column_key(name)}" for name in known if len(known) <= MAX_FIELDS)]
    return list(dict.fromkeys(columns))


def guessed(options: Options, columns: list[str], rows: list[Row], files: Attachments) -> Options:
    """The options with every column that could be found. One that could not stays None."""
    chosen = _given(options, columns)
    taken = {name for given in chosen.values() for name in names.columns_of(given)}
    # An empty column is the last resort: files with several kinds of task have a null `answer` beside their `label`.
    empty = [name for name in columns if not any(is_filled(cell(row, name)) for row in rows)]
    free = [name for name in columns if name not in taken and name not in empty]

    def settle(role: str, guess: Any) -> None:
        taken = names.columns_of(chosen.setdefault(role, guess))
        free[:] = [column for column in free if column not in taken and column.partition(".")[0] not in taken]

    settle("media", [] if options.text_only else media_columns(free, rows, files))
    settle("split", split_column(free, rows))
    settle("system", names.first(names.SYSTEM, free) or "")
    settle("choices", [] if chosen.get("distractors") else _choices(free, rows))
    settle("distractors", [] if chosen["choices"] else [name for name in free if names.DISTRACTOR.fullmatch(name)])
    settle("tools", "" if options.text_only else tools_column(free, rows))
    has_answers = options.answer is not None or any(name in free for name in {*names.ANSWER} - {*names.SOLUTION})
    settle("tests", [] if has_answers else test_columns(free, rows))
    if chosen["tests"]:
        settle("solution", names.first((*names.CODE, *names.SOLUTION), free) or "")
        settle("answer", "")
    if chosen["media"] and (said := _transcript(free)):
        settle("answer", said)
    settle("prompt", _prompt_beside_media(free, rows) if chosen["media"] else _prompt(free, empty, rows))
    settle("answer", _answer(free, empty, chosen, rows))
    is_open = chosen["answer"] and not (chosen["choices"] or chosen["distractors"])
    settle("aliases", [name for name in free if is_open and names.ALIAS.fullmatch(name)])
    settle("solution", names.first(names.SOLUTION, free) or "")
    if options.answer_after is None:
        answer, prompt = chosen["answer"], (chosen["prompt"] or [""])[0]
        answers = (text_in(row, answer) if answer else last_reply(cell(row, prompt)) for row in rows)
        chosen["answer_after"] = mark_in(list(filter(None, answers)))
    return options.model_copy(update=chosen)


def completed(mapping: Options, options: Options, columns: list[str], rows: list[Row]) -> Options:
    """Adds how the answers are written. Asks the user about a column that is missing or ambiguous."""
    there = f"The columns are {', '.join(columns[:30])}."
    if not (mapping.prompt or (mapping.media and mapping.prompt is not None)):
        raise Unreadable(f"No column is named like a prompt. Say which one holds it. {there}", "prompt")
    if mapping.answer is None:
        raise Unreadable(f"No column is named like an answer. Say which one holds it, or none. {there}", "answer")
    question = mapping.prompt[-1] if mapping.prompt else None
    for role, column in (("prompt", question), ("answer", mapping.answer)):
        if getattr(options, role) is None and f"{column}__2" in columns:
            raise Unreadable(f"Two columns are named {column}. Choose {column} or {column}__2 as the {role}.", role)
    if not mapping.answer or mapping.distractors or mapping.tools:
        return mapping
    if mapping.choices:
        found = ((text_in(row, mapping.answer), readable_choices(row, mapping.choices)) for row in rows)
        form = mapping.answer_form or form_of([(answer, choices) for answer, choices in found if choices])
        return mapping.model_copy(update={"answer_form": form})
    if mapping.answer_list or mapping.answer_after:
        return mapping
    answered = (row for row in rows if text_in(row, mapping.answer))
    examples = [(cell(row, mapping.answer), text_in(row, question)) for row in answered]
    return mapping.model_copy(update={"answer_list": list_meaning(mapping.answer, examples)})


def _given(options: Options, columns: list[str]) -> dict[str, Any]:
    def find(name: str, role: str) -> str:
        spellings = (name, column_key(name), ".".join(map(column_key, name.split("."))))
        if name and not any(spelling in columns for spelling in spellings):
            raise Unreadable(f"There is no column {quoted(name)}. The columns are {', '.join(columns[:30])}.", role)
        return names.first(spellings, columns) or ""

    return {
        role: [find(name, role) for name in given if name] if isinstance(given, list) else find(given, role)
        for role, given in options.model_dump(include=set(names.ROLES), exclude_none=True).items()
    }


def _like(wanted: tuple[str, ...], columns: list[str]) -> str | None:
    """By its name, or else by one word of it, as in "Question (English)"."""
    partly = [name for name in columns if set(wanted[:4]) & set(name.split("_")) and not name.endswith(names.ABOUT)]
    return names.first(wanted, columns) or (partly[0] if len(partly) == 1 else None)


def _choices(columns: list[str], rows: list[Row]) -> list[str]:
    if listing := names.first(names.CHOICES, columns):
        return [listing]
    for word, series in column_series(columns).items():
        answer = _like(names.ANSWER, [name for name in columns if name not in series])
        # A number may be a class and not a place, as the label of sentence1 and sentence2 is.
        forms = [form for form in FORMS if form == "letter" or word in names.MAYBE_CHOICE_WORDS]
        found = ((text_in(row, answer), readable_choices(row, series)) for row in rows)
        named = (each and any(each.place_of(text, form) is not None for form in forms) for text, each in found)
        if word in names.CHOICE_WORDS or (answer and most(named)):
            return series
    return []


def _prompt(columns: list[str], empty: list[str], rows: list[Row]) -> list[str] | None:
    if messages := names.first(names.MESSAGES, columns):
        return [messages]
    main = _like(names.PROMPT, columns) or names.first(names.PROMPT, empty)
    if main is None:
        others = [
            name for name in columns if name not in names.ANSWER and (name == "source" or not names.is_metadata(name))
        ]
        # A bare list asks nothing. In Countdown the other column, `target`, is the rest of the question.
        return others[:1] if len(columns) <= 2 and not any(holds_lists(name, rows) for name in others[:1]) else None
    if most(isinstance(cell(row, main), dict) for row in rows):
        field = names.first([f"{main}.{name}" for name in ("stem", *names.PROMPT)], columns)
        return [field] if field else None
    if any(is_conversation(cell(row, main)) for row in rows):
        return [main]
    before = ["instruction"] * (main != "instruction") + [name for name in columns if name in names.CONTEXT]
    before = [name for name in before if name in columns and name != main and adds_to([main], name, rows)]
    return [*before, main, *["input"] * (main == "instruction" and "input" in columns)]


def _transcript(columns: list[str]) -> str | None:
    """Where nothing else is named like an answer, a column such as `text` is the answer and not the prompt."""
    return None if _like(names.ANSWER, columns) else names.first(names.TRANSCRIPT, columns)


def _prompt_beside_media(columns: list[str], rows: list[Row]) -> list[str] | None:
    """A picture or a recording may be the whole question."""
    return _prompt(columns, [], rows) if names.first(names.MESSAGES, columns) or _like(names.PROMPT, columns) else []


def _answer(columns: list[str], empty: list[str], chosen: dict[str, Any], rows: list[Row]) -> str | None:
    if chosen["choices"] and most((each := readable_choices(row, chosen["choices"])) and each.marked for row in rows):
        return ""
    if named := _like(names.ANSWER, columns) or names.first(names.ANSWER, empty):
        return named
    if chosen["prompt"] and most(is_conversation(cell(row, chosen["prompt"][0])) for row in rows):
        return ""
    if len(columns) == 1 and not names.is_metadata(columns[0]) and columns[0] not in names.QUESTION_PARTS:
        values = (cell(row, columns[0]) for row in rows)
        return None if most(isinstance(each, list | dict) and not listed_in(each) for each in values) else columns[0]
    return None if columns else ""
