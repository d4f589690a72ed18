"""Content parts. An image or a sound is a part that names a stored file by its hash."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, TypeGuard

from heldout.media import KINDS
from runs.protocol.text import digest_of

# {"type": "text", "text"}, or {"type": "image" or "audio", "sha256"}. Where Heldout has read the file, an image also
# has its `width`, its `height` and a hash of its pixels as `content`, and a sound has its `seconds`.
Part = dict[str, Any]
# Text alone is always a string.
Content = str | list[Part]

SHA256 = "[0-9a-f]{64}"
_IS_SHA256 = re.compile(SHA256).fullmatch


def is_media(value: Any) -> TypeGuard[Part]:
    return isinstance(value, dict) and value.get("type") in KINDS and bool(_IS_SHA256(str(value.get("sha256"))))


def media_in(value: Any) -> list[Part]:
    """In order, from anywhere in a piece of JSON."""
    return list(_media_in(value))


def _media_in(value: Any) -> Iterator[Part]:
    if is_media(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _media_in(item)


def text_in(content: Content | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def with_media_after_tools(messages: Iterable[Any]) -> list[Any]:
    """Many APIs and chat templates take only text from a tool, so its images and sounds follow as the user's."""
    moved: list[Any] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        own = list(run)
        if parts := media_in([each["content"] for each in own]) if are_results else []:
            own = [*({**each, "content": text_in(each["content"])} for each in own), {"role": "user", "content": parts}]
        moved += own
    return moved


def mark_of(part: Part) -> str:
    """Stands for an image or a sound in text. It is the same for the same pixels, however they were saved."""
    return f"[{part['type']} {str(part.get('content') or part['sha256'])[:32]}]"


def described(content: Content) -> str:
    """The text, with a mark in the place of each image or sound."""
    if isinstance(content, str):
        return content
    return "\n".join(mark_of(part) if is_media(part) else _words(part) for part in content)


def _words(part: Part) -> str:
    """An adapter's own task may still hold its file in base64."""
    return part["text"] if part["type"] == "text" else digest_of(part)
