"""Finds the images and audio of a row, and puts them in their places among its messages."""

import base64
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from environments import media
from environments.episodes import Message
from environments.task_sets import names
from environments.task_sets.conversations import is_conversation, media_parts_in
from environments.task_sets.readers.archives import Attachments
from environments.task_sets.table import (
    MAX_BULK_MIB,
    MEBIBYTE,
    BadRow,
    Embedded,
    Row,
    Unreadable,
    cell,
    is_filled,
    most,
    quoted,
    structure_in,
    text_of,
)
from heldout.files import AUDIO_FILE, MEDIA_FILE
from heldout.media import BASE64_STARTS, inline_media, media_type
from runs.protocol.media import Part, is_media

SAMPLED_CELLS = 50
MAX_MEDIA_IN_A_TASK = 100
# Compressed audio is stored at ten times its size or so.
MAX_STORED_MIB = 4 * MAX_BULK_MIB
_MARK = re.compile(r"<(?:image|audio)[ _]?(\d{0,3})>", re.IGNORECASE)
_LONGEST_NAME = 1000
_HOLDERS = ("bytes", "path", "url", "image", "audio", "image_url", "audio_url", "file_name", "sha256")


def media_columns(columns: list[str], rows: list[Row], files: Attachments) -> list[str]:
    """Those that hold files or their names, but for the ones that look like a part of the answer."""
    samples = {
        name: [each for value in _sample(rows, name) for each in _items(value)]
        for name in columns
        if "." not in name and name not in names.ANSWER and not names.words(name) & {*names.ANSWER_PARTS, "mask"}
    }
    embedded = [name for name, items in samples.items() if any(map(_is_embedded, items))]
    if embedded or not files.count:
        return embedded + [name for name in samples if name not in embedded and _names_files(samples[name], files)]
    # A column whose files are all missing is among them, so that the import says so.
    named = [name for name, items in samples.items() if most(map(_is_file_name, items))]
    if any(_names_files(samples[name], files) for name in named):
        return named
    # Failing that, names without their extensions.
    plain = (name for name in samples if names.MEDIA.fullmatch(name) or names.words(name) & names.FILE_WORDS)
    return [name for name in plain if most(files.has(text_of(each)) for each in samples[name])][:1] or named


def _sample(rows: list[Row], column: str) -> Iterator[Any]:
    filled = islice((value for row in rows if is_filled(value := cell(row, column))), SAMPLED_CELLS)
    return (value for value in filled if not _is_chat(value))


def _is_chat(value: Any) -> bool:
    listed = structure_in(value) if is_conversation(value) else None
    return isinstance(listed, list) and any(isinstance(each, dict) and {"role", "from"} & set(each) for each in listed)


def _items(value: Any) -> list[Any]:
    """A cell holds one file or a list of them, each perhaps in an object as Hugging Face's are."""
    value = structure_in(value)
    if isinstance(value, str) and len(value) < _LONGEST_NAME and not _is_embedded(value):
        several = re.split(r"\s*[;,|\n]\s*", value.strip())
        return several if all(map(_is_file_name, several)) else [value]
    return [_inner(each) for each in (value if isinstance(value, list) else [value]) if is_filled(each)]


def _inner(value: Any) -> Any:
    while isinstance(value, dict) and not (is_media(value) or inline_media(value)):
        value = next((value[key] for key in _HOLDERS if is_filled(value.get(key))), None)
    return value


def _is_embedded(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith(("data:image/", "data:audio/")) or (value.startswith(BASE64_STARTS) and len(value) > 60)
    return isinstance(value, Embedded) or (isinstance(value, dict) and not is_media(value))


def _is_file_name(value: Any) -> bool:
    is_text = isinstance(value, str) and len(value) < _LONGEST_NAME and not value.startswith(("http:", "https:"))
    return is_text and bool(MEDIA_FILE.search(value.strip()))


def _names_files(items: list[Any], files: Attachments) -> bool:
    return any(_is_file_name(each) and files.has(each) for each in items)


class MediaReader:
    """Makes the parts of one import. Their files are in `media.folder()`."""

    def __init__(self, columns: list[str], files: Attachments) -> None:
        self._columns, self._files = columns, files
        self._parts: dict[object, Part] = {}
        self._size = 0
        # How much has been decoded, in pixels or their like, for a preview to stop by.
        self.work = 0

    def parts_of(self, row: Row, conversation: Any, folder: str) -> list[Part]:
        """Those that a conversation holds, or else those of the media columns."""
        own = [item for part in media_parts_in(conversation) if (item := _inner(part)) is not None]
        items = [("its messages", item) for item in own] or [
            (f"the column {name}", item) for name in self._columns for item in _items(cell(row, name))
        ]
        if len(items) > MAX_MEDIA_IN_A_TASK:
            raise BadRow(f"has {len(items):,} images or sounds, and the limit is {MAX_MEDIA_IN_A_TASK}")
        parts = [(self._part(item, where, folder), _is_embedded(item)) for where, item in items]
        # A dataset may have one picture both as a file and as its bytes. Any other repeat is part of the question.
        embedded = [] if own else [part for part, is_embedded in parts if is_embedded]
        return [part for part, is_embedded in parts if is_embedded or part not in embedded]

    def _part(self, item: Any, where: str, folder: str) -> Part:
        if _is_embedded(item):
            return self._made(_bytes_of(item), "", f"has a file in {where} that")
        name = item["sha256"] if is_media(item) else text_of(item)
        if (member := self._files.find(name, folder)) is None:
            cause = "no address is fetched" if name.startswith(("http:", "https:")) else "it is not among the files"
            raise BadRow(f"names {quoted(name)} in {where}, and {cause}")
        if member not in self._parts:
            self._parts[member] = self._made(member.read(), member.path, f"names {quoted(name)}, which")
        part = self._parts[member]
        # A set that was downloaded keeps its tasks' ids, though its photos were saved again on the way in.
        is_ours = is_media(item) and item["sha256"] == part["sha256"] and isinstance(item.get("content"), str)
        return part | {"content": item["content"][:32]} if is_ours else part

    def _made(self, data: bytes, name: str, subject: str) -> Part:
        kind = media_type(data)
        make: Callable[[bytes], Part] = media.image
        if kind.startswith("audio") if kind else AUDIO_FILE.search(name):
            make = media.audio
        try:
            part = make(data)
        except media.MediaError as error:
            raise BadRow(f"{subject} {error.cause}") from None
        self.work += 100_000 + part.get("width", 0) * part.get("height", 0) + int(part.get("seconds", 0) * 100_000)
        self._size += (media.folder() / part["sha256"]).stat().st_size
        if self._size > MAX_STORED_MIB * MEBIBYTE:
            raise Unreadable(f"The images and audio would take more than the limit of {MAX_STORED_MIB:,} MiB.")
        return part


def _bytes_of(item: Any) -> bytes:
    if isinstance(item, Embedded):
        return item.read()
    if found := inline_media(item):
        return found[1]
    with suppress(ValueError):
        return base64.b64decode(item + "==")
    return b""


def with_media(messages: list[Message], parts: list[Part]) -> list[Message]:
    """Each part goes where a mark such as <image> or <image 2> stands. The others come before the first question."""
    marks = [found[1] for message in messages for found in _MARK.finditer(str(message["content"]))]
    numbered = [int(number) for number in marks if number]
    if max(numbered, default=0) > len(parts) or 0 in numbered or len(marks) - len(numbered) not in (0, len(parts)):
        raise BadRow(f"has {len(marks):,} marks such as <image>, which do not fit its {len(parts):,} files")
    first = [part for at, part in enumerate(parts, 1) if at not in numbered and len(marks) == len(numbered)]
    in_order, shown = iter(parts), []
    for message in messages:
        content, first = (first, []) if message["role"] == "user" else ([], first)
        for at, piece in enumerate(_MARK.split(str(message["content"]))):
            if at % 2:
                content.append(parts[int(piece) - 1] if piece else next(in_order))
            elif piece.strip():
                content.append(media.text(piece.strip()))
        shown.append(message | {"content": media.content_of(content)})
    return shown
