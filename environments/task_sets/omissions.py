"""Finds the columns that the model would not see, though the question may need them."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from environments.task_sets import names
from environments.task_sets.choices import readable_choices, structure_in
from environments.task_sets.options import Options
from environments.task_sets.table import Row, Unreadable, cell, is_filled, most, quoted, text_in

_MEDIA_NAME = re.compile(
    r"(?:decoded_|question_)?(?:image|img|picture|photo|screenshot|diagram|audio|video)s?"
    r"(?:_?\d+|_(?:id|path|url|file|name|filename|bytes|base64|data)s?)?"
)
_MEDIA_FILE = re.compile(r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|svg|wav|mp[34]|flac|ogg|webm)(?:\?\S*)?$", re.IGNORECASE)
_EMBEDDED = re.compile(r"!\[[^][\n]{0,200}]\([^)\s]|<image[ _]?\d*>")
_TOOLS = {"tools", "functions", "function", "apis", "available_tools", "tool_definitions", "tool_schemas"}
# Scripts that put no spaces between words.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{8}")
_LETTER = re.compile(r"\(?[A-Ja-j][).]?")


def unseen_columns(mapping: Options, columns: list[str], rows: list[Row]) -> dict[str, str]:
    """What each holds that a task of text cannot carry."""
    found = {}
    for column in () if mapping.text_only else [*_unused(mapping, columns), *(mapping.prompt or [])]:
        values = _filled(rows, column)
        is_prompt = column in (mapping.prompt or [])
        if column in _TOOLS and not is_prompt and any(isinstance(structure_in(each), list | dict) for each in values):
            found[column] = "tools"
        elif (
            most(_is_media(each) or any(map(_EMBEDDED.search, _texts(each))) for each in values)
            if is_prompt
            else any(map(_is_media, values)) or _MEDIA_NAME.fullmatch(column)
        ):
            found[column] = "an image, sound or video"
    return found


def check_omissions(mapping: Options, options: Options, columns: list[str], rows: list[Row], notes: list[str]) -> None:
    """Asks about them, unless the user has chosen the columns."""
    unused = [column for column in _unused(mapping, columns) if not _is_about_something_else(column)]
    if options.choices is None and not (mapping.choices or mapping.distractors) and mapping.answer:
        _check_choices(mapping, unused, rows)
    shown = [*(mapping.prompt or []), *(mapping.choices or []), mapping.system or ""]
    found = (column for column in unused if _reads_like_a_question(column, rows) and adds_to(shown, column, rows))
    doubtful = list(islice(found, 10))
    if not doubtful:
        return
    example = next(filter(None, (text_in(row, doubtful[0]) for row in rows)), "")
    others = f" So do {', '.join(doubtful[1:])}." * (len(doubtful) > 1)
    finding = f"The column {doubtful[0]} looks like part of the question, as in {quoted(example)}.{others}"
    prompt = " + ".join(mapping.prompt or [])
    if options.prompt is None:
        raise Unreadable(f"{finding} Choose all the columns of the prompt, or choose {prompt} alone.", "prompt")
    notes.append(f"{finding} The model sees only {prompt}.")


def adds_to(shown: list[str], column: str, rows: list[Row]) -> bool:
    """Whether the column says something that those shown do not already."""

    def squeezed(row: Row, columns: list[str]) -> str:
        return re.sub(r"\W+", "", " ".join(text for name in columns for text in _texts(cell(row, name)))).casefold()

    own = ((row, text) for row in rows if (text := squeezed(row, [column])))
    new = [text not in squeezed(row, shown) for row, text in own]
    return sum(new) > len(new) / 10


def _check_choices(mapping: Options, unused: list[str], rows: list[Row]) -> None:
    answers = [text_in(row, mapping.answer) for row in rows]
    lists = (
        column for column in unused if most(isinstance(structure_in(each), list) for each in _filled(rows, column))
    )
    suspects = [
        column
        for column in lists
        if most(
            (choices := readable_choices(row, [column])) and (answer in choices.texts or len(answer) == 1)
            for row, answer in zip(rows, answers, strict=True)
        )
        and not most(text_in(row, mapping.answer).isdigit() and not _has_words(cell(row, column)) for row in rows)
        and adds_to(mapping.prompt or [], column, rows)
    ]
    if not suspects and most(map(_LETTER.fullmatch, answers)):
        prompts = (" ".join(text_in(row, name) for name in mapping.prompt or []) for row in rows)
        suspects = [] if most(re.search(r"\b[Bb][).:]", prompt) for prompt in prompts) else unused
    if suspects:
        raise Unreadable(
            f"An answer such as {quoted(answers[0])} seems to name a choice, and the prompts have none. "
            f"Say which columns hold the choices, or none. Those left are {', '.join(suspects[:30])}.",
            "choices",
        )


def _unused(mapping: Options, columns: list[str]) -> list[str]:
    """An object counts as one column, unless a field of it is used."""
    used = {name for role in names.ROLES for name in names.columns_of(getattr(mapping, role))}
    opened = {name.partition(".")[0] for name in used if "." in name}
    return [
        column for column in columns if column not in used and ("." in column) == (column.partition(".")[0] in opened)
    ]


def _is_about_something_else(column: str) -> bool:
    is_unseen = column in _TOOLS or _MEDIA_NAME.fullmatch(column)
    return bool(is_unseen or names.is_metadata(column) or names.words(column) & names.ANSWER_PARTS)


def _reads_like_a_question(column: str, rows: list[Row]) -> bool:
    values = _filled(rows, column)
    if column in names.QUESTION_PARTS and column != "task":
        return bool(values)
    return most(any(map(_is_prose, _texts(value))) for value in values)


def _is_prose(text: str) -> bool:
    words = len(text.split(maxsplit=5))
    return words >= 5 or (words >= 3 and text.rstrip().endswith((".", "?", "!"))) or bool(_UNSPACED.search(text))


def _has_words(value: Any) -> bool:
    return any(re.search(r"[^\W\d]", text) for text in _texts(value))


def _is_media(value: Any) -> bool:
    return any(
        isinstance(each, bytes) or (isinstance(each, str) and _names_media(each.strip())) for each in _leaves(value)
    )


def _names_media(text: str) -> bool:
    return text.startswith(("data:image/", "data:audio/")) or (len(text) < 500 and bool(_MEDIA_FILE.search(text)))


def _filled(rows: list[Row], column: str) -> list[Any]:
    return [value for row in rows if is_filled(value := cell(row, column))]


def _texts(value: Any) -> Iterator[str]:
    return (str(each) for each in _leaves(value) if isinstance(each, str | int | float))


def _leaves(value: Any) -> Iterator[Any]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), list | dict):
            waiting += reversed(value.values() if isinstance(value, dict) else value)
        else:
            yield value
