"""Finds the columns that the model would not see, though the question may need them."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from environments.task_sets import names
from environments.task_sets.choices import readable_choices
from environments.task_sets.conversations import before_calls, media_parts_in
from environments.task_sets.options import Options
from environments.task_sets.table import (
    BadRow,
    Embedded,
    Row,
    Unreadable,
    cell,
    is_filled,
    leaves,
    most,
    quoted,
    structure_in,
    text_in,
)

_MEDIA_FILE = re.compile(r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|svg|wav|mp[34]|flac|ogg|webm)(?:\?\S*)?$", re.IGNORECASE)
_EMBEDDED = re.compile(
    r"!\[[^][\n]{0,200}]\([^)\s]|<image[ _]?\d*>|<img\s[^<>]{0,200}src=|\\includegraphics|data:(?:image|audio)/\w+;"
    r"|https?://\S{1,300}\.(?:png|jpe?g|gif|webp)\b",
    re.IGNORECASE,
)
# A question about HTML or Markdown quotes such markup as code.
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_QUESTION = re.compile(r"[?？؟]\W{0,3}$")
# Scripts that put no spaces between words.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{8}")
_LETTER = re.compile(r"\(?[A-Ja-j][).]?")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")

_MEDIA = "an image, sound or video"


class MediaCheck:
    """Refuses a row that has media or tools which the model would not be given."""

    def __init__(self, mapping: Options, columns: list[str], rows: list[Row]) -> None:
        self._unused, self._has_tools = _unused(mapping, columns), bool(mapping.tools)
        self._question = [*_shown(mapping), *(name for name in self._unused if not _is_about_something_else(name))]
        # In these columns every filled cell counts, whatever it looks like.
        self._whole = {name: _MEDIA for name in mapping.prompt or [] if most(map(_is_media, _filled(rows, name)))}
        for name in self._unused:
            if name in names.TOOLS and any(isinstance(structure_in(each), list | dict) for each in _filled(rows, name)):
                self._whole[name] = "tools"
            elif names.MEDIA.fullmatch(name) or most(map(_is_media, _filled(rows, name))):
                self._whole[name] = _MEDIA

        # Beside the columns that are shown, others hold a file's origin, a mask or a worked solution.
        self.left_out = [name for name in self._unused if self._whole.get(name) == _MEDIA] if mapping.media else []
        self._is_chosen = bool(mapping.media)

    def check(self, row: Row, has_media: bool) -> None:
        found = {name: what for name, what in self._whole.items() if is_filled(cell(row, name))}
        if has_media or self._is_chosen:
            found = {name: what for name, what in found.items() if what != _MEDIA}
        else:
            found |= {name: _MEDIA for name in self._unused if _is_media(structure_in(cell(row, name)))}
        asked = [] if has_media else [name for name in self._question if name not in self.left_out]
        shown = {name: before_calls(cell(row, name)) if self._has_tools else cell(row, name) for name in asked}
        found |= {name: _MEDIA for name, value in shown.items() if _embeds_media(value)}
        for name, what in found.items():
            advice = ". An image or a sound needs a column of its own, and its file beside the table" * (what == _MEDIA)
            raise BadRow(f"has {what} in the column {name} that the model would not get{advice}", "text_only")


def check_omissions(mapping: Options, options: Options, columns: list[str], rows: list[Row], notes: list[str]) -> None:
    """Stops at a column that looks like part of the question. If the user chose the prompt, it only adds a note."""
    unused = _unused(mapping, columns)
    if options.choices is None and not (mapping.choices or mapping.distractors) and mapping.answer:
        _check_choices(mapping, [column for column in unused if not _is_about_something_else(column)], rows)
    shown = _shown(mapping)
    found = (column for column in unused if _reads_like_a_question(column, rows) and adds_to(shown, column, rows))
    doubtful = list(islice(found, 10))
    if not doubtful:
        return
    example = next(filter(None, (text_in(row, doubtful[0]) for row in rows)), "")
    others = f" So do {', '.join(doubtful[1:])}." * (len(doubtful) > 1)
    finding = f"The column {doubtful[0]} looks like part of the question, as in {quoted(example)}.{others}"
    prompt = " + ".join(mapping.prompt or mapping.media or [])
    if options.prompt is None:
        raise Unreadable(f"{finding} Choose all the columns of the prompt, or choose {prompt} alone.", "prompt")
    notes.append(f"{finding} The model sees only {prompt}.")


def adds_to(shown: list[str], column: str, rows: list[Row]) -> bool:
    """Whether the column says something that those shown do not already."""

    def is_new(row: Row) -> bool:
        seen = " ".join(text for name in shown for text in _texts(cell(row, name)))
        letters, numbers = _squeezed(seen), set(_NUMBER.findall(seen))
        # Item by item, since a prompt may write [2, 3, 5] as "2, 3 and 5". The 2 in 25 does not count.
        items = set(_texts(structure_in(cell(row, column))))
        return not all(item in numbers if _NUMBER.fullmatch(item) else _squeezed(item) in letters for item in items)

    new = [is_new(row) for row in rows if is_filled(cell(row, column))]
    return sum(new) > len(new) / 10


def holds_lists(column: str, rows: list[Row]) -> bool:
    """Whether most of its cells are lists or grids of plain values."""
    lists = map(structure_in, _filled(rows, column))
    return most(isinstance(each, list) and not any(isinstance(item, dict) for item in each) for each in lists)


def _squeezed(text: str) -> str:
    return re.sub(r"\W+", "", text).casefold()


def _shown(mapping: Options) -> list[str]:
    return [
        name
        for role in ("prompt", "choices", "distractors", "system")
        for name in names.columns_of(getattr(mapping, role))
        if name
    ]


def _check_choices(mapping: Options, unused: list[str], rows: list[Row]) -> None:
    answers = [text_in(row, mapping.answer) for row in rows]
    lists = (
        column
        for column in unused
        if not names.words(column) & names.DESCRIBING_LISTS
        and most(isinstance(structure_in(each), list) for each in _filled(rows, column))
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
    is_unseen = column in names.TOOLS or names.MEDIA.fullmatch(column)
    return bool(is_unseen or names.is_metadata(column) or names.words(column) & names.ANSWER_PARTS)


def _reads_like_a_question(column: str, rows: list[Row]) -> bool:
    values = _filled(rows, column)
    if names.words(column) & names.TITLES and not names.words(column) & (names.ANSWER_PARTS | names.QUESTION_PARTS):
        return _titles_ask(values)
    if _is_about_something_else(column):
        return False
    if column in names.QUESTION_PARTS and column != "task":
        return bool(values)
    if not names.words(column) & names.DESCRIBING_LISTS and holds_lists(column, rows):
        return True
    return most(any(map(_is_prose, _texts(value))) for value in values)


def _titles_ask(values: list[Any]) -> bool:
    """A forum's titles are questions or sentences. Those of articles and exercises are names, and often repeat."""
    titles = {value for value in values if isinstance(value, str)}
    if sum(bool(_QUESTION.search(title)) for title in titles) > len(titles) / 10:
        return True
    return len(titles) > len(values) / 2 and most(map(_is_sentence, titles))


def _is_sentence(title: str) -> bool:
    capitals = sum(word[0].isupper() for word in title.split()[1:] if len(word) > 3)
    return (_is_prose(title) or len(title.split()) > 3) and capitals < 2


def _is_prose(text: str) -> bool:
    words = len(text.split(maxsplit=5))
    return words >= 5 or (words >= 3 and text.rstrip().endswith((".", "?", "!"))) or bool(_UNSPACED.search(text))


def _has_words(value: Any) -> bool:
    return any(re.search(r"[^\W\d]", text) for text in _texts(value))


def _embeds_media(value: Any) -> bool:
    """Whether a cell shows an image or a sound. A sentence that mentions a file does not."""
    if media_parts_in(value):
        return True
    return any(isinstance(each, Embedded) or (isinstance(each, str) and shows_media(each)) for each in leaves(value))


def shows_media(text: str) -> bool:
    is_file = len(text.split(maxsplit=1)) == 1 and "/" in text and _names_media(text.strip())
    return is_file or bool(_EMBEDDED.search(text) and _EMBEDDED.search(_CODE.sub("", text)))


def _is_media(value: Any) -> bool:
    return any(
        isinstance(each, Embedded) or (isinstance(each, str) and _names_media(each.strip())) for each in leaves(value)
    )


def _names_media(text: str) -> bool:
    return text.startswith(("data:image/", "data:audio/")) or (len(text) < 500 and bool(_MEDIA_FILE.search(text)))


def _filled(rows: list[Row], column: str) -> list[Any]:
    return [value for row in rows if is_filled(value := cell(row, column))]


def _texts(value: Any) -> Iterator[str]:
    return (str(each) for each in leaves(value) if isinstance(each, str | int | float))
